"""A pytest plugin for the host: lists each test with each of the guests that it asks for."""

import json
from pathlib import Path

import pytest

from lab.marker import marker_of


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--lab-listing", type=Path, required=True)


def pytest_collection_finish(session: pytest.Session) -> None:
    listing = []
    for item in session.items:
        marker = marker_of(item)
        for guest in dict.fromkeys(marker.guests + marker.full_guests):
            entry = {"test": item.nodeid, "guest": guest.to_json(), "full": guest not in marker.guests}
            entry |= {"alone": marker.alone, "after_reboot": marker.after_reboot}
            listing.append({**entry, "needs": marker.needs + guest.needs})
    session.config.getoption("lab_listing").write_text(json.dumps(listing))
