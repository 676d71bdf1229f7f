"""Made-up machine dumps: the files that a kernel would show for a topology."""

import io
import tarfile

from cpuwarden.core.cpuset import CpuSet

CPU = "/sys/devices/system/cpu"


def sysfs_files(topology):
    files = {
        f"{CPU}/online": str(topology.online),
        f"{CPU}/present": str(topology.online | topology.offline),
        f"{CPU}/isolated": str(topology.isolated),
    }
    for socket_id, socket in enumerate(topology.sockets):
        for cpu in socket:
            files[f"{CPU}/cpu{cpu}/topology/physical_package_id"] = str(socket_id)
            files[f"{CPU}/cpu{cpu}/topology/core_siblings_list"] = str(socket)
    for core in topology.cores:
        files |= {f"{CPU}/cpu{cpu}/topology/thread_siblings_list": str(core) for cpu in core}
    for cache_id, sharing in enumerate(topology.l3):
        for cpu in sharing:
            folder = f"{CPU}/cpu{cpu}/cache/index3"
            files |= {f"{folder}/level": "3", f"{folder}/id": str(cache_id)}
            files[f"{folder}/shared_cpu_list"] = str(sharing)
    for node, cpus in topology.numa.items():
        files[f"/sys/devices/system/node/node{node}/cpulist"] = str(cpus)
    return files


def with_offline(files, cpus):
    """The same machine after these CPUs were unplugged."""
    gone = CpuSet.parse(cpus)
    folders = tuple(f"{CPU}/cpu{cpu}/" for cpu in gone)
    left = {path: text for path, text in files.items() if not path.startswith(folders)}
    for path, text in left.items():
        if path.endswith(("_list", "cpulist", f"{CPU}/online")):
            left[path] = str(CpuSet.parse(text) - gone)
    return left | {f"{folder}online": "0" for folder in folders}


def write_folder(root, files):
    for path, text in files.items():
        target = root / path.lstrip("/")
        if path.endswith("/"):
            target.mkdir(parents=True, exist_ok=True)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text if "\0" in text else f"{text}\n")
    return root


def archive_bytes(files, links=(), prefix=""):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(prefix + path.lstrip("/"))
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
        for path, target in dict(links).items():
            member = tarfile.TarInfo(prefix + path.lstrip("/"))
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    return packed.getvalue()
