"""Replaces PyYAML's binding to libyaml in gpunode.pyz, which cannot contain native code.

PyYAML's own scanner rejects tabs that libyaml accepts, and differs from it in a few smaller ways.
This one follows libyaml 0.2.5, so that the roles read a file as the installed agent will. It leaves
`%` directives to PyYAML.
"""

from typing import Any, NoReturn

from yaml.parser import Parser
from yaml.reader import Reader
from yaml.resolver import Resolver
from yaml.scanner import Scanner, ScannerError

__all__ = ["CSafeLoader"]

BREAKS = "\r\n\x85\u2028\u2029"


class CSafeLoader(Reader, Scanner, Parser, Resolver):
    """Parses a stream into YAML events. gpunode builds the nodes from those itself."""

    def __init__(self, stream: bytes) -> None:
        Reader.__init__(self, stream)
        Scanner.__init__(self)
        Parser.__init__(self)
        Resolver.__init__(self)
        self._replacements: dict[str, str] = {}

    def peek(self, index: int = 0) -> str:
        character: str = super().peek(index)
        return self._replacements.get(character, character)

    def _scan_with(self, replacements: dict[str, str], scan: Any, *arguments: Any) -> Any:
        """Runs a scanning method while `peek` replaces some characters with others.

        The method makes its decisions from `peek`, but still copies the real characters.
        """
        before, self._replacements = self._replacements, replacements
        try:
            return scan(*arguments)
        finally:
            self._replacements = before

    def _fail(self, problem: str) -> NoReturn:
        raise ScannerError(None, None, problem, self.get_mark())

    def scan_to_next_token(self) -> None:
        """A tab separates tokens, except where it could be taken for indentation."""
        super().scan_to_next_token()
        while self.peek() == "\t" and (self.flow_level or not self.allow_simple_key):
            self.forward()
            super().scan_to_next_token()

    def scan_tag(self) -> Any:
        """A comma ends a tag, so that the first item of `[!T4, A100]` is not lost."""
        token = self._scan_with(dict.fromkeys("\t,[]", " "), super().scan_tag)
        if self.peek() in "[]" or (self.peek() == "," and not self.flow_level):
            self._fail("did not find expected whitespace or line break")
        return token

    def scan_block_scalar_indicators(self, start_mark: Any) -> Any:
        return self._scan_with(
            {"\t": " ", "#": " "}, super().scan_block_scalar_indicators, start_mark
        )

    def scan_block_scalar_ignored_line(self, start_mark: Any) -> Any:
        return self._scan_with({"\t": " "}, super().scan_block_scalar_ignored_line, start_mark)

    def scan_block_scalar_indentation(self) -> Any:
        found = super().scan_block_scalar_indentation()
        if self.peek() == "\t":
            self._fail("found a tab character where an indentation space is expected")
        return found

    def scan_block_scalar_breaks(self, indent: int) -> Any:
        found = super().scan_block_scalar_breaks(indent)
        if self.peek() == "\t" and self.column < indent:
            self._fail("found a tab character where an indentation space is expected")
        return found

    def scan_flow_scalar_non_spaces(self, double: bool, start_mark: Any) -> Any:
        try:
            chunks = super().scan_flow_scalar_non_spaces(double, start_mark)
            "".join(chunks).encode()
        except (ValueError, OverflowError):
            self._fail("found invalid Unicode character escape code")
        return chunks

    def scan_plain(self) -> Any:
        """Within brackets, `?` is a plain character, and a colon needs a space before a bracket."""
        token = self._scan_with({"?": "x"}, super().scan_plain)
        if self.flow_level and (
            ":?" in token.value or (self.peek() == ":" and self.peek(1) in ",[]{}")
        ):
            self._fail("found unexpected ':'")
        return token

    def scan_plain_spaces(self, indent: int, start_mark: Any) -> Any:
        """Tabs are blanks between words and at the end of a line, but they never indent."""
        position = self.pointer
        while self.buffer[position] in " \t":
            position += 1
        column = 0
        while (character := self.buffer[position]) in f" \t{BREAKS}":
            if character == "\t" and column < indent:
                self.forward(position - self.pointer)
                self._fail("found a tab character that violates indentation")
            column = 0 if character in BREAKS else column + 1
            position += 1
        return self._scan_with({"\t": " "}, super().scan_plain_spaces, indent, start_mark)
