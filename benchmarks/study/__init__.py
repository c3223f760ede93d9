"""The speed study: does a policy trained here move at the speed that it is told? See docs/speed-study.md."""
