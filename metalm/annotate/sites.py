"""A user's table of site descriptions."""

from datamodules.errors import MetalmError
from datamodules.metadata.urls import domain
from datamodules.read.reader import read_records
from datamodules.read.records import BadRecord

_SITE_COLUMNS = ("domain", "site", "host", "url")
_DESCRIPTION_COLUMNS = ("description", "website_description")
_MAX_LABELS = 127  # The most that a DNS name can have.


class SiteDescriptions:
    """Descriptions by domain, from a file in any format that has the fields `domain` and `description`."""

    def __init__(self, path: str) -> None:
        self._descriptions: dict[str, str] = {}
        for record in read_records(path, expected=_SITE_COLUMNS + _DESCRIPTION_COLUMNS):
            if isinstance(record, BadRecord):
                raise MetalmError(f"{record.place}: {record.cause}. Fix the table of site descriptions.")
            site = next((record.fields[name] for name in _SITE_COLUMNS if record.fields.get(name)), None)
            described = [record.fields[name] or "" for name in _DESCRIPTION_COLUMNS if name in record.fields]
            host = domain(site).removeprefix("www.") if isinstance(site, str) else ""
            if not host or not described or not isinstance(described[0], str):
                raise MetalmError(
                    f"{record.place}: no domain with a description among the fields {', '.join(record.fields)}. "
                    "Give each site a domain and a description."
                )
            description = described[0].strip()
            if description and self._descriptions.setdefault(host, description) != description:
                raise MetalmError(f"{record.place}: {host} has a different description above. Keep one of them.")
        if not self._descriptions:
            raise MetalmError(f"{path}: the table describes no site. Give it the columns domain and description.")

    def find(self, host: str) -> str | None:
        """The description of the host itself or, failing that, of the nearest domain above it."""
        labels = host.split(".")[-_MAX_LABELS:]
        names = (".".join(labels[start:]) for start in range(len(labels)))
        return next((self._descriptions[name] for name in names if name in self._descriptions), None)
