"""What a person has said of a dataset's episodes, and what the stages do about it. The dataset is never changed."""
