"""How the hub mirror can be told to fail."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class HubRule:
    """What is special about one repository."""

    token: str | None = field(default=None, repr=False)
    """Gates its files behind this token. Once any rule has a token, the hub rejects those that no rule has."""
    approved: bool = True
    """`False`: even a valid token has not been granted access."""
    missing: bool = False
    """The repository does not exist."""
    unavailable_file: str | None = None
    """This file is answered with 503."""
    corrupt_file: str | None = None
    """This file has wrong bytes of the right size."""
    claimed_bytes: int | None = None
    """The listing gives each weight file this size."""
