"""`hf-pretrain ime` in a terminal: the candidates change with each key."""

import gc

from prompt_toolkit import Application
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import FormattedTextControl, Layout, Window

from ..errors import InputError
from ..ime.literals import is_letter, written
from ..ime.session import TypingSession

_HELP = "Space or a number chooses, Enter keeps the letters, - and = turn the page, Esc drops the keys, Ctrl-D ends."
_PAGES = dict.fromkeys(("=", Keys.Down, Keys.Right, Keys.PageDown), 1)
_PAGES |= dict.fromkeys(("-", Keys.Up, Keys.Left, Keys.PageUp), -1)


class Terminal:
    def __init__(self, session: TypingSession, page_size: int) -> None:
        self._session, self._page_size = session, page_size
        self._first, self._message = 0, ""

    def run(self) -> str:
        """Returns the text."""
        bindings = KeyBindings()
        bindings.add(Keys.Any)(self._on_key)
        for key in (Keys.ControlC, Keys.ControlD):
            bindings.add(key)(lambda event: event.app.exit())
        window = Window(FormattedTextControl(self._screen), wrap_lines=True, dont_extend_height=True)
        self._session.press("a")  # Load the compiled code now, so that the first key is answered at once.
        self._screen()
        self._session.insert("")
        gc.freeze()  # Otherwise the garbage collector delays some keys while it scans every imported module.
        Application[None](Layout(window), key_bindings=bindings, erase_when_done=True).run()
        return self._session.text + self._session.keys

    def _screen(self) -> StyleAndTextTuples:
        page = self._session.candidates[self._first : self._first + self._page_size]
        return [
            ("", self._session.text),
            ("underline", self._session.keys),
            ("[SetCursorPosition]", ""),
            ("", " \n" + "  ".join(f"{number} {text}" for number, (text, _) in enumerate(page, 1)) + "\n"),
            ("ansired", self._message) if self._message else ("ansibrightblack", _HELP),
        ]

    def _on_key(self, event: KeyPressEvent) -> None:
        key, first = event.key_sequence[-1].key, self._first
        self._first, self._message = 0, ""
        try:
            if key == Keys.Backspace:
                self._session.backspace()
            elif key == Keys.BracketedPaste:
                self._session.insert(self._session.keys + event.data.replace("\r\n", "\n").replace("\r", "\n"))
            elif self._session.keys:
                self._while_converting(key, first)
            else:
                self._start(key)
        except InputError as error:
            self._message = str(error)

    def _start(self, key: Keys | str) -> None:
        if key == Keys.Enter:
            self._session.insert("\n")
        elif len(key) == 1 and is_letter(key):
            self._session.press(key)
        elif len(key) == 1:
            self._session.insert(written(key, self._session.text))

    def _while_converting(self, key: Keys | str, first: int) -> None:
        session = self._session
        if key in (Keys.Enter, Keys.Escape):
            session.insert(None if key == Keys.Enter else "")
        elif key in _PAGES:
            turned = first + _PAGES[key] * self._page_size
            self._first = turned if 0 <= turned < len(session.candidates) else first
        elif key in list(" 123456789"):
            place = 0 if key == " " else int(key) - 1
            if place < self._page_size and first + place < len(session.candidates):
                session.choose(first + place)
            else:
                self._first = first
        elif len(key) == 1 and (is_letter(key) or key in "';ü"):  # Some shuangpin layouts use the semicolon.
            session.press(key)
        elif len(key) == 1:  # Punctuation ends the sentence.
            session.choose(first)
            session.press(key) if session.keys else self._start(key)
