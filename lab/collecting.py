"""A pytest plugin for the host: lists each test with each of the guests that it asks for."""

import json
from pathlib import Path

import pytest

from lab.marker import wishes_of


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--lab-listing", type=Path, required=True)


def pytest_collection_finish(session: pytest.Session) -> None:
    listing = []
    for item in session.items:
        wishes = wishes_of(item)
        for guest in dict.fromkeys(wishes.guests + wishes.full_guests):
            entry = {"test": item.nodeid, "guest": guest.to_json(), "full": guest not in wishes.guests}
            listing.append({**entry, "alone": wishes.alone, "needs": wishes.needs + guest.needs})
    session.config.getoption("lab_listing").write_text(json.dumps(listing))
