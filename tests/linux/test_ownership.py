import os

import pytest

from cpuwarden.core.errors import InputError
from cpuwarden.linux.files import require_root_only
from cpuwarden.runtimes.process.directory import ManifestDirectory
from tests.support.static_pods import StaticPods

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root distrusts other users' files")


@pytest.fixture
def file(tmp_path):
    file = tmp_path / "above" / "pods" / "web.yaml"
    file.parent.mkdir(parents=True)
    file.touch(0o644)
    return file


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("opening", ["owner", "group", "world"])
def test_a_file_that_another_user_can_write_or_replace_is_refused(file, level, opening):
    require_root_only(file)
    weak = (file, *file.parents)[level]
    if opening == "owner":
        os.chown(weak, 1234, -1)
    else:
        weak.chmod(0o775 if opening == "group" else 0o757)
    with pytest.raises(InputError, match=f"{weak}, and so"):
        require_root_only(file)


def test_a_sticky_folder_above_is_fine_but_not_a_strangers_link_in_it(file):
    file.parent.chmod(0o1777)
    link = file.with_name("link.yaml")
    link.symlink_to("../pods/web.yaml")
    require_root_only(link)
    os.chown(link, 1234, -1, follow_symlinks=False)
    with pytest.raises(InputError, match="user 1234 owns"):
        require_root_only(link)
    with pytest.raises(InputError, match="other users can write"):
        require_root_only(file.parent)


def test_the_folders_that_a_link_leads_through_count_too(file, tmp_path):
    (tmp_path / "link").symlink_to(file)
    file.parent.chmod(0o777)
    with pytest.raises(InputError):
        require_root_only(tmp_path / "link")


def test_in_a_manifest_folder_each_unfit_entry_is_reported_and_the_rest_are_read(tmp_path):
    pods = StaticPods(tmp_path)
    pods.add("good")
    pods.add("open")
    pods.file("open").chmod(0o666)
    pods.file("loop").symlink_to("loop.yaml")
    os.mkfifo(pods.file("pipe"), 0o600)
    folder = ManifestDirectory(pods.folder)
    assert [manifest.pod.name for manifest in folder.scan()] == ["good"]
    complaints = ("symbolic links", "other users can write", "not a regular file")
    assert all(text in problem for text, problem in zip(complaints, folder.problems, strict=True))
