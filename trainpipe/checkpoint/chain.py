"""Reads an incremental checkpoint together with the earlier checkpoints that it builds on.

A *chain* is a full checkpoint and the *increments* saved after it; each of these is a *link*. An increment
stores only the table rows that have changed since the link before, and all other state in full. To *compact*
a chain is to end it with a new full checkpoint. That one may store the changed rows too, so that an inference
server which has loaded every link need not read all of the tables again.

Each checkpoint has a *manifest*, the JSON file that describes it. Three of its keys tie the links together:

    id          a random name, which tells this checkpoint from any other that was saved at the same path
    needs       the name and id of each earlier link of its chain, from the full checkpoint on
    previous    the name and id of the checkpoint that its changed rows are relative to, if it has any
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from trainpipe.checkpoint import encoding, matrices, storage
from trainpipe.checkpoint import folder as folders
from trainpipe.checkpoint.checksums import require_size
from trainpipe.checkpoint.encoding import Stored
from trainpipe.checkpoint.reading import Reader, reader_of
from trainpipe.checkpoint.storage import AnyPath, PathOrUrl
from trainpipe.checkpoint.tensor_file import OnDisk
from trainpipe.errors import CheckpointError, describe

MOST_INCREMENTS = 20  # After this many increments, the next save is a full checkpoint.


class Link(NamedTuple):
    """One checkpoint of a chain."""

    path: AnyPath
    manifest: dict[str, Any]

    @property
    def id(self) -> str:
        return self.manifest["id"]


class Chain(Reader):
    """A reader for a checkpoint and the earlier links that it needs. `links` has them, oldest first.

    `since` is the id of a checkpoint that the caller has loaded already. If every later link is still there
    and stores its changes, `links` has only those, and `only_changes` is true. With `verifies`, each tensor
    is checked as it is read. A link that is missing or damaged raises a CheckpointError that names it.

    Making one reads only the manifests, and `outline` reads nothing more. Tensors come into memory through
    Reader's methods whose names begin with `read`, which take the placeholders that `outline` gives.
    """

    def __init__(self, path: AnyPath, since: str | None = None, verifies: bool = False) -> None:
        self.path = path
        self._verifies = verifies
        self._reader = functools.cache(self._make_reader)
        with self._naming_in_errors(path):
            self.newest = Link(path, folders.read_manifest(path))
        links = self._links_after(since)
        self.only_changes = links is not None
        if links is None:
            links = [*map(self._link, self.newest.manifest["needs"]), self.newest]
        self.links = links

    @property
    def spans_a_compaction(self) -> bool:
        """Say whether the links begin in an earlier chain than the checkpoint's own."""
        return self.only_changes and len(self.links) > len(self.newest.manifest["needs"])

    def _link(self, name_and_id: list[str]) -> Link:
        name, expected_id = name_and_id
        path = self.path.absolute().with_name(name)
        with self._naming_in_errors(path):
            link = Link(path, folders.read_manifest(path))
            if link.id != expected_id:
                raise ValueError("another checkpoint has taken its place")
        return link

    def _links_after(self, since: str | None) -> list[Link] | None:
        """Return the links after the one with the id `since`, or None if their changes cannot be used."""
        if since is None:
            return None
        if since == self.newest.id:
            return []
        links = [self.newest]
        # Beyond this many links, it is cheaper to read the newest chain from its full checkpoint.
        while len(links) <= 2 * MOST_INCREMENTS:
            previous = links[0].manifest["previous"]
            if previous is None:
                return None
            _, previous_id = previous
            if previous_id == since:
                return links
            try:
                links.insert(0, self._link(previous))
            except CheckpointError:  # It may be a link of an earlier chain, which has been deleted.
                return None
        return None

    @contextmanager
    def _naming_in_errors(self, link: AnyPath) -> Iterator[None]:
        """Turn any error inside the block into one that names this link, and says what to do."""
        subject = str(self.path)
        if link != self.path:
            subject = f"{self.path} needs {link.name}, which"
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise CheckpointError(f"{subject} cannot be read: {describe(error)}") from error
            problem = f"is damaged: {describe(error)}"
            if not folders.is_complete(link):
                problem = "is missing"
            raise CheckpointError(f"{subject} {problem}. Nothing was loaded{self._remedy(link)}") from error

    def _remedy(self, damaged: AnyPath) -> str:
        """Return the advice that ends an error's message, or nothing if there is no older checkpoint."""
        if (older := folders.before(damaged)) is None:
            return ""
        what_to_move = f"{damaged.name} out of its folder"
        if damaged != self.path:
            what_to_move = f"{damaged.name} and all later ones out of their folder"
        return f". The one before it is {older}: load that, or move {what_to_move} and resume as before"

    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Check the checksums of the links' files. Each rank checks another subset of them."""
        files = [(link, name) for link in self.links for name in link.manifest["files"]]
        for link, name in files[rank::world_size]:
            with self._naming_in_errors(link.path):
                folders.verify(link.path, name, link.manifest["files"][name])

    def verify_sizes(self) -> None:
        """Check that every file is there and has its size, which takes one listing for each link."""
        for link in self.links:
            with self._naming_in_errors(link.path):
                sizes = storage.sizes_under(link.path)
                for name, checksums in link.manifest["files"].items():
                    require_size(name, sizes[name], checksums)

    def outline(self) -> dict[str, Any]:
        """Return the checkpoint's state dict, with a `Stored` placeholder for each tensor.

        A table that is spread over several links is given as a base with layers of changes (see matrices.py).
        """
        state = self._state_of(len(self.links) - 1)
        latest_changes = state.pop("changes", {})
        if len(self.links) == 1 and not self.only_changes:
            return state
        states = [*map(self._state_of, range(len(self.links) - 1)), {"changes": latest_changes}]
        full_state = None
        if not self.only_changes:
            full_state = states.pop(0)
        for key, changes in latest_changes.items():
            *parents, name = changes["path"]  # These keys lead to the table in the state dict.
            entries = encoding.entry_at(state, parents)
            layers = [each["changes"][key]["shards"] for each in states]
            base = full_state and encoding.entry_at(full_state, changes["path"])
            entries[name] = matrices.layered(matrices.shape_of(entries[name]), base, layers)
        return state

    def _state_of(self, number: int) -> dict[str, Any]:
        """Return the state dict of the link with this index. Its placeholders note that index."""
        link = self.links[number]
        with self._naming_in_errors(link.path):
            return encoding.decode(link.manifest["state"], lambda stored: stored._replace(link=number))

    def _make_reader(self, number: int) -> Reader:
        return reader_of(*self.links[number], self._verifies)

    def locate(self, stored: Stored) -> OnDisk:
        with self._naming_in_errors(self.links[stored.link].path):
            return self._reader(stored.link).locate(stored)

    def read_tensor(self, stored: Stored) -> Tensor:
        with self._naming_in_errors(self.links[stored.link].path):
            return self._reader(stored.link).read_tensor(stored)


def open_state(path: PathOrUrl) -> dict[str, Any]:
    """Verify a checkpoint, or a folder's newest, and return its state dict. This needs no pipeline.

    The 2-D tensors of the model and the optimizer stay on disk, in the forms that `matrices.decode` takes.
    """
    chain = Chain(folders.find(storage.as_path(path)))
    chain.verify()
    outline = chain.outline()
    large = {key: outline.pop(key) for key in ("model", "optimizer")}
    return chain.read_all(outline) | chain.read_except_matrices(large)
