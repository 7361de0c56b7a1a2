"""Keeps untrusted text, such as a run's `conf` or a signal, from becoming syntax in a shell command, SQL or HTML.

A guarded template never holds that text. It holds stand-ins: random words, which pass through variables, loops,
macros, containers and concatenation like any other. An operation that needs the text, such as a filter, gets it,
and what it returns is hidden again. Only when the output is complete, and so each stand-in's place is known, is the
text checked and put in. A path that nobody thought of therefore yields a meaningless word, never unchecked text.
"""

import json
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, MappingView, Sized
from contextlib import suppress
from datetime import date, time, timedelta
from numbers import Number
from typing import Any
from uuid import UUID

from jinja2 import Undefined

from aioflow.exceptions import AirflowFailException
from aioflow.model.templates.quoting import SQL, Language, Place, is_plain
from aioflow.secrets.masking import mask

_STAND_IN = re.compile(r"conf[0-9a-f]{16}n[0-9]+x")
_HOLDS_NO_TEXT = (type(None), Number, date, time, timedelta, UUID, range, Undefined)
_SEQUENCES = (list, tuple, set, frozenset, MappingView)
_DOLLAR_QUOTE = re.compile(r"\$\w*\$")
_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')

Origins = dict[int, tuple[Any, Any]]
"""By the id of a value that an operation was given: that value, and what the template had in its place."""


class UnsafeConf(AirflowFailException):
    """Untrusted text would have changed the meaning of a command or a query.

    The task fails with no retry. In a shell command or SQL, such text must be plain: a number, or letters, digits and
    `_@%+=:,./-` with no leading or doubled `-`. It may have spaces if the template has put it in quotes. In HTML it is
    escaped. This holds through filters, loops, macros and included files.

    Untrusted are a run's `conf` and id, a partition key or an asset update's `extra` that a caller gave, signals,
    people's answers, and the names of files and keys that operators list. In native DAGs, so are the HTTP bodies, SQL
    results and objects that operators fetch, and whatever a provider's operators return.

    Params' defaults, variables, and what functions, commands and pods return are not checked. Nor is text that an
    object or a macro finds by itself, and hands to the template. One `xcom_pull` of several tasks is checked whole if
    any of them is untrusted. What a function or filter makes of untrusted text must be plain as a whole, except with
    `~`, `+`, `%`, `format`, `join` and `tojson`.

    `| quote` adds the quotes, so it is refused inside others. It quotes each item of a list. In SQL it refuses a
    backslash, which databases read differently.

    An operator names its fields with `template_guards = {"script": "shell"}`, or "sql", "html" or "windows". A name
    such as "job.query" guards one key of a dict. `xcom_from_outside = True` says that its own XComs are untrusted. A
    provider's fields are guarded by their `template_fields_renderers`, and by usual names such as `command`, `sql`,
    `query` and `table`. If it builds a command from any other field, name that in a subclass.
    """


def _rebuild(container: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(container, dict):
        return {change(key): change(item) for key, item in container.items()}
    items = [change(item) for item in container]
    if hasattr(container, "_fields"):
        return type(container)(*items)
    return next((kind(items) for kind in (tuple, set, frozenset) if isinstance(container, kind)), items)


class Guard:
    """The stand-ins of one rendering of one template."""

    def __init__(self, language: Language, where: str) -> None:
        self.language = language
        self._where = where
        self._prefix = f"conf{os.urandom(8).hex()}n"
        self._hidden: dict[str, Any] = {}
        self._stand_ins: dict[str, str] = {}
        self._quoted: set[str] = set()
        self._unescaped: dict[str, str] = {}
        self._reveals = 0

    def reads(self) -> int:
        """Rises whenever any code reads an untrusted value."""
        raise NotImplementedError

    def hides(self, value: Any) -> bool:
        return isinstance(value, str) and self._prefix in value

    def stand_in(self, value: Any) -> str:
        word = f"{self._prefix}{len(self._hidden)}x"
        self._hidden[word] = value
        return word

    def conceal(self, value: Any, origins: Origins | None = None) -> Any:
        if origins and id(value) in origins:
            return origins[id(value)][1]
        if isinstance(value, _HOLDS_NO_TEXT) or (isinstance(value, Sized) and len(value) == 0):
            return value
        if isinstance(value, str):
            if value in self._hidden:
                return value
            text = str.__str__(self.reveal(value))
            # Equal texts share a stand-in, so that they still work as keys.
            return self._stand_ins.get(text) or self._stand_ins.setdefault(text, self.stand_in(text))
        if type(value) is dict or isinstance(value, (*_SEQUENCES, Iterator)):
            return _rebuild(value, lambda item: self.conceal(item, origins))
        return self.stand_in(value)

    def reveal(self, value: Any, origins: Origins | None = None) -> Any:
        """The real value. One that holds no stand-in is given back itself, not copied."""
        before = self._reveals
        real = value
        if self.hides(value):
            self._reveals += 1
            if value in self._hidden:
                real = self._hidden[value]
            else:
                real = _STAND_IN.sub(lambda word: str(self._hidden.get(word[0], word[0])), value)
        elif isinstance(value, (dict, *_SEQUENCES)):
            rebuilt = _rebuild(value, lambda item: self.reveal(item, origins))
            return value if before == self._reveals else rebuilt
        # Python has one object for each single character, so finding the author's in a result would prove nothing.
        if origins is not None and (real is not value or (isinstance(value, str) and len(value) > 1)):
            origins[id(real)] = (real, value)
        return real

    def apply(self, function: Callable[..., Any], args: Any, kwargs: Any = None, *, pure: bool = False) -> Any:
        """Call a function with the real values, and hide whatever it may have made from `conf`."""
        kwargs = kwargs or {}
        origins: Origins = {}
        before = (self._reveals, self.reads())
        real_args, real_kwargs = self.reveal((args, kwargs), origins)
        result = function(*real_args, **real_kwargs)
        if before == (self._reveals, self.reads()):
            return result
        if pure and isinstance(result, str) and before[1] == self.reads():
            # If it does the same with stand-ins, as join and format do, that shows which parts are the author's.
            with suppress(Exception):
                outline = function(*args, **kwargs)
                if self.hides(outline) and self.reveal(outline) == result:
                    return outline
        return self.conceal(result, origins)

    def to_json(self, dump: Callable[[Any], str], value: Any) -> Any:
        """JSON whose brackets and quotes are the author's. Each string in it is judged by what it decodes to."""
        result = self.apply(dump, [value], pure=True)
        if result not in self._hidden:
            return result

        def hide(string: re.Match[str]) -> str:
            word = self.stand_in(string[1])
            self._unescaped[word] = json.loads(string[0])
            return f'"{word}"'

        return _JSON_STRING.sub(hide, self._hidden[result])

    def look_up(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call something that finds a value by name. It is the author's, unless it is a default or untrusted."""
        real_args, real_kwargs = self.reveal((args, kwargs))
        reads = self.reads()
        result = function(*real_args, **real_kwargs)
        if reads != self.reads():
            return self.conceal(result)
        for real, given in zip((*real_args, *real_kwargs.values()), (*args, *kwargs.values()), strict=True):
            if result is real:
                return given
        return result

    def key_in(self, container: Any, key: Any) -> Any:
        """The form in which a container holds a key or an item: as a stand-in, or as itself."""
        real = self.reveal(key)
        forms = (key, self._stand_ins.get(real, key) if isinstance(real, str) else key)
        return next((form for form in forms if form in container), real)

    def iterate(self, value: Any) -> Any:
        return [self.conceal(item) for item in self.reveal(value)] if self.hides(value) else value

    def quote(self, value: Any) -> str:
        before = self._reveals
        text = self.language.quote(self.reveal(list(value) if isinstance(value, Iterator) else value))
        if before == self._reveals or self.language.marks is None or not text:
            return text
        word = self.stand_in(text)
        self._quoted.add(word)
        return word

    def conceal_params(self, params: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[Any, Any]:
        """A value that equals its default is the author's, even if a trigger form has sent it back in `conf`."""
        concealed = {}
        for name, value in params.items():
            if name not in defaults:
                name, value = self.conceal((name, value))
            elif value != defaults[name]:
                value = self.conceal(value)
            concealed[name] = value
        return concealed

    def release(self, output: Any) -> Any:
        """Put the text in, or refuse. Native rendering may have given a container."""
        if isinstance(output, (dict, *_SEQUENCES)):
            # If this was JSON, parsing it has undone the escapes.
            self._hidden |= self._unescaped
            self._unescaped.clear()
            return _rebuild(output, self.release)
        if not self.hides(output):
            return output
        if self.language.marks is None:
            return _STAND_IN.sub(lambda word: self.language.quote_text(self._text(word[0])), output)
        starts, places = zip((0, Place.BARE), *self.language.marks(output), strict=True)
        has_dollar_quote = self.language is SQL and _DOLLAR_QUOTE.search(output) is not None
        last = (0, "")

        def checked(word: re.Match[str]) -> str:
            nonlocal last
            text, place = self._text(word[0]), places[bisect_right(starts, word.start()) - 1]
            before = last[1] if last[0] == word.start() else output[word.start() - 1]
            last = (word.end(), text[-1:])
            if place is Place.BARE and before in ("\\", "$"):
                place = Place.OTHER
            if word[0] in self._quoted and place is Place.BARE and not (has_dollar_quote and "$" in text):
                return text
            if not is_plain(self._unescaped.get(word[0], text), place):
                raise self._refusal(text, place, word[0] in self._quoted)
            if self.language is SQL and place is not Place.QUOTED:
                seams = {before + text[:1], text[-1:] + output[word.end() : word.end() + 1]}
                if seams & {"--", "/*", "*/"}:
                    raise UnsafeConf(
                        f"{self._where}: {_excerpt(text)} and the character beside it would mark a comment in SQL. "
                        "Put a space between them in the template, or pass the value in parameters=."
                    )
            return text

        return _STAND_IN.sub(checked, output)

    def _text(self, word: str) -> str:
        return str(self._hidden.get(word, word))

    def _refusal(self, text: str, place: Place, quoted: bool) -> UnsafeConf:
        if quoted:
            place_name = "inside $$" if place is Place.BARE else place.value
            return UnsafeConf(
                f"{self._where}: | quote adds its own quotes, which protect nothing {place_name}. "
                f"{self.language.remedy}, or move the expression to where no quotes surround it."
            )
        return UnsafeConf(
            f"{self._where}: {_excerpt(text)} comes from outside (as a run's conf or id, or a signal, does), and could "
            f"change the meaning of {self.language.name}. "
            f"{self.language.remedy}, or write {{{{ value | quote }}}} outside any quotes. "
            "If it is meant as code, add | safe, or turn on the setting trust_conf."
        )


def _excerpt(text: str) -> str:
    text = mask(text)
    return repr(text if len(text) <= 80 else text[:80] + "...")
