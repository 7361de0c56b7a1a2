"""A question to a person, and what makes an answer fit it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from datetime import datetime
from typing import Any, TypedDict

from aioflow.exceptions import (
    DagDefinitionError,
    InvalidRequest,
    NotAssigned,
    ParamValidationError,
)
from aioflow.model.arguments import as_list
from aioflow.model.params import NOTSET, ParamsDict
from aioflow.model.support.names import hint
from aioflow.model.values import codec
from aioflow.secrets.masking import mask

# The size limit for a stored question or answer.
MAX_CHARACTERS = 2**20
LONGEST_NAME = 250


class HITLUser(TypedDict):
    """A person who may answer a request, or who has: a dict with `id` and `name`."""

    id: str
    name: str


class InputResponse(TypedDict):
    chosen_options: list[str]
    params_input: dict[str, Any]
    responded_at: datetime
    responded_by_user: HITLUser | None
    """None if the timeout gave the defaults."""
    timedout: bool


# Someone who gave no name. `None` would say that nobody answered.
ANONYMOUS = HITLUser(id="anonymous", name="anonymous")


@dataclass(frozen=True, slots=True)
class Prompt:
    """What a person is shown and may answer. Its fields are plain JSON."""

    subject: str
    body: str | None
    options: list[str]
    defaults: list[str] | None
    multiple: bool
    params: dict[str, dict[str, Any]]
    """As `ParamsDict.describe` gives them."""
    assigned_users: list[HITLUser]


@dataclass(frozen=True, slots=True)
class Question(Prompt):
    key: str = ""
    """Which of a try's questions this is."""

    @classmethod
    def checked(
        cls,
        *,
        subject: Any,
        body: Any,
        options: Any,
        defaults: Any,
        multiple: bool,
        params: ParamsDict,
        assigned_users: Any,
        key: str = "",
    ) -> "Question":
        if not isinstance(options, list | tuple) or not options or not all(isinstance(one, str) for one in options):
            raise DagDefinitionError(f"options must be a list of text with at least one entry, not {options!r:.80}.")
        options = list(dict.fromkeys(map(str.__str__, options)))
        defaults = as_list(defaults) or None
        for default in defaults or ():
            if default not in options:
                raise DagDefinitionError(f"The default {default!r} is not an option. {_offer(default, options)}")
        if defaults and defaults[1:] and not multiple:
            raise DagDefinitionError(f"There are {len(defaults)} defaults. Give one, or set multiple=True.")
        if "_options" in params:
            raise DagDefinitionError("The name '_options' is reserved. Give the param another.")
        params.check_defaults()
        users = [as_user(user, DagDefinitionError) for user in as_list(assigned_users)]
        body = None if body is None else str(body)
        return cls(str(subject), body, options, defaults, bool(multiple), params.describe(), users, key)

    @classmethod
    def decode(cls, text: str) -> "Question":
        return cls(**codec.decode(text))

    def encode(self) -> str:
        return codec.encode({field.name: getattr(self, field.name) for field in fields(self)})

    def repeats(self, other: "Question") -> bool:
        """Whether an answer to the other also answers this. `request_input` compares keys, not wording."""
        return other == (replace(self, subject=other.subject, body=other.body) if self.key else self)

    @property
    def title(self) -> str:
        # Masked first, since half of a secret would not be recognised.
        return mask(self.subject).strip()[:200]

    def choices(self, chosen: Any) -> list[str]:
        """The chosen options, after validation. A lone option need not be named."""
        if chosen is None and not self.options[1:]:
            return self.options
        chosen = as_list(chosen)
        if not chosen:
            raise InvalidRequest(f"No option is chosen. {_offer('', self.options)}")
        offered = set(self.options)
        for option in chosen:
            if not isinstance(option, str) or option not in offered:
                raise InvalidRequest(f"{option!r:.80} is not an option. {_offer(option, self.options)}")
        chosen = list(dict.fromkeys(chosen))
        if chosen[1:] and not self.multiple:
            raise InvalidRequest(f"This request takes one option, but {len(chosen)} are chosen. Choose one.")
        return chosen  # type: ignore[no-any-return]

    def values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A value that fits for every param: the given one, or else its default."""
        for name in given:
            if name not in self.params:
                known = hint(name, self.params) or f" It has: {', '.join(self.params) or 'none'}."
                raise ParamValidationError(f"This request has no param {name!r:.80}.{known}")
        form = ParamsDict.from_description(self.params)
        values = {name: given.get(name, form.get_param(name).value) for name in form}
        problems = [f"{name!r} {why}" for name, value in values.items() if (why := form.get_param(name).problem(value))]
        if problems:
            raise ParamValidationError(f"The answer does not fit the request's params: {'; '.join(problems)}.")
        return {name: value for name, value in values.items() if value is not NOTSET}

    def answerer(self, user: Any) -> HITLUser:
        """Whom to record. An assigned user is known by id, and recorded under the name that the DAG gives."""
        named = None if user is None else as_user(user, InvalidRequest)
        if not self.assigned_users:
            return named or ANONYMOUS
        for assigned in self.assigned_users:
            if named and named["id"] == assigned["id"]:
                return assigned
        ids = some_of([one["id"] for one in self.assigned_users])
        if named is None:
            raise NotAssigned(f"This request is assigned to the users with the ids {ids}. Say which of them answers.")
        raise NotAssigned(f"The user {named['id']!r} may not answer this request. It is assigned to the ids {ids}.")

    def default_answer(self) -> dict[str, Any] | None:
        """What a timeout answers, if anything."""
        if self.defaults is None:
            return None
        values = {name: param["value"] for name, param in self.params.items()}
        return {"chosen_options": self.defaults, "params_input": values, "responded_by_user": None}


def as_user(user: Any, error: type[Exception]) -> HITLUser:
    """From an id, or from a dict with `id` and perhaps `name`."""
    fields = user if isinstance(user, Mapping) else {"id": user}
    user_id = str(fields["id"]) if type(fields.get("id")) is int else fields.get("id")
    name = fields.get("name") or user_id
    for text in (user_id, name):
        if not isinstance(text, str) or not 0 < len(text) <= LONGEST_NAME or not text.isprintable():
            raise error(
                f"{user!r:.80} does not name a user. Give an id, or {{'id': ..., 'name': ...}}, "
                f"each of 1 to {LONGEST_NAME} printable characters."
            )
    return HITLUser(id=str(user_id), name=str(name))


def _offer(given: Any, options: list[str]) -> str:
    return hint(str(given)[:LONGEST_NAME], options[:1000]).lstrip() or f"The options are {some_of(options)}."


def some_of(names: list[str]) -> str:
    return ", ".join(f"{name!r:.80}" for name in names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")
