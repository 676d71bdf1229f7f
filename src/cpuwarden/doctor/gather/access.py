"""Tells a file that is absent, which is a fact, from one that this user may not see."""

from cpuwarden.doctor.facts import UnknownError
from cpuwarden.linux.filetree import FileTree


def require_access(tree: FileTree, path: str) -> None:
    if tree.forbidden(path):
        raise UnknownError(f"this user may not read {path}; run as root")
