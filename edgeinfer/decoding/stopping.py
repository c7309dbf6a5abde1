"""Stop string matching on streamed text."""


class StopStringMatcher:
    """Passes text through until a stop string is complete, and buffers any suffix that could begin one."""

    def __init__(self, stop_strings: tuple[str, ...]) -> None:
        self._stop_strings = stop_strings
        self._first_characters = {string[0] for string in stop_strings}
        self.buffered_text = ""
        self.matched = False

    def push_text(self, text: str) -> str:
        """Returns the text that is now certain to be part of the output."""
        if not self._stop_strings:
            return text
        text = self.buffered_text + text
        self.buffered_text = ""
        starts = {string: text.find(string) for string in self._stop_strings}
        matches = [(start + len(string), start) for string, start in starts.items() if start >= 0]
        if matches:
            self.matched = True
            _, start = min(matches)  # the match that ends first
            return text[:start]
        for start, character in enumerate(text):
            if character in self._first_characters and self._is_stop_prefix(text[start:]):
                self.buffered_text = text[start:]
                return text[:start]
        return text

    def _is_stop_prefix(self, text: str) -> bool:
        return any(string.startswith(text) for string in self._stop_strings)
