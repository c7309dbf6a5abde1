"""The kinds of request. A new task, such as pooling or transcription, is one more subclass of `Request`."""
