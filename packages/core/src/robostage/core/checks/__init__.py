"""Finding a dataset's bad episodes, from its motions and from some frames of each camera."""
