"""Which fields of a manifest a host process can honour.

A field that promises isolation which a host process does not have is refused. Any other that has no
effect here is named in a warning.
"""

from collections.abc import Collection, Iterator

from cpuwarden.formats.fields import Fields, as_boolean, shown

HOST_IMAGE = "host"

_POD_FIELDS = frozenset(
    {"containers", "initContainers", "restartPolicy", "terminationGracePeriodSeconds", "securityContext"}
    | {"priority", "priorityClassName", "overhead", "resources"}
)
_HOST_NAMESPACES = ("hostNetwork", "hostPID", "hostIPC", "hostUsers")
_CONTAINER_FIELDS = frozenset(
    {"name", "image", "command", "args", "env", "workingDir", "resources", "securityContext"}
)
_USER_FIELDS = frozenset({"runAsUser", "runAsGroup", "runAsNonRoot"})
_POD_SECURITY = _USER_FIELDS | {"supplementalGroups", "supplementalGroupsPolicy", "fsGroup"}
_CONTAINER_SECURITY = _USER_FIELDS | {"allowPrivilegeEscalation", "privileged"}
_HARMLESS_SECURITY = frozenset({"fsGroupChangePolicy", "seLinuxChangePolicy", "windowsOptions"})
_NO_PROMISE: tuple[object, ...] = (None, False, {}, [], "", "Unmasked", {"type": "Unconfined"})
_PROFILE_ANNOTATIONS = ("container.apparmor.security.", "seccomp.security.", "container.seccomp.security.")


def check_fields(document: Fields) -> list[str]:
    """Raise `InputError` for a refused field, and return the paths of the ignored ones."""
    spec = document.child("spec")
    annotations = document.child("metadata").child("annotations")
    for key, profile in annotations.values.items():
        if key.startswith(_PROFILE_ANNOTATIONS) and profile != "unconfined":
            raise _refusal(annotations, key)
    for key in _HOST_NAMESPACES:
        if spec.get(key, as_boolean) is False:
            raise _refusal(spec, key)
    if spec.values.get("runtimeClassName"):
        raise _refusal(spec, "runtimeClassName")
    ignored = list(_others(spec, {*_POD_FIELDS, *_HOST_NAMESPACES}))
    ignored += _check_security(spec.child("securityContext"), _POD_SECURITY)
    for container in spec.children("initContainers"):
        is_sidecar = container.text("restartPolicy") == "Always"
        ignored += _check_container(
            container, _CONTAINER_FIELDS | ({"restartPolicy"} if is_sidecar else set())
        )
    for container in spec.children("containers"):
        ignored += _check_container(container, _CONTAINER_FIELDS)
    return ignored


def _check_container(container: Fields, honoured: Collection[str]) -> Iterator[str]:
    if (image := container.text("image")) != HOST_IMAGE:
        raise container.error(
            "image",
            f"{shown(image)} is not run: there are no images here, and the command would run on the host",
            f"write `image: {HOST_IMAGE}` if that is what you want",
        )
    # Without its mounts a container would read and write the host's own files at those paths.
    for key in ("volumeMounts", "volumeDevices"):
        if container.values.get(key):
            raise _refusal(container, key)
    yield from _others(container, honoured)
    yield from _check_security(container.child("securityContext"), _CONTAINER_SECURITY)
    resources = container.child("resources")
    yield from _others(resources, ("requests", "limits"))
    for kind in ("requests", "limits"):
        yield from _others(resources.child(kind), ("cpu", "memory"))


def _check_security(context: Fields, honoured: Collection[str]) -> Iterator[str]:
    """Unknown keys are refused too: a misspelt `runAsUser` must not run as root."""
    for key, value in context.values.items():
        only_adds = key == "capabilities" and not context.child(key).values.get("drop")
        # In Python 0 equals False, but a user id of 0 is a value.
        is_void = value in _NO_PROMISE and type(value) is not int
        if key in honoured or is_void:
            continue
        if key not in _HARMLESS_SECURITY and not only_adds:
            raise _refusal(context, key)
        yield context.place(key)


def _others(fields: Fields, honoured: Collection[str]) -> Iterator[str]:
    for key, value in fields.values.items():
        if key not in honoured and value not in (None, {}, []):
            yield fields.place(key)


def _refusal(fields: Fields, key: str) -> Exception:
    return fields.error(
        key,
        "this asks for isolation that a host process does not have",
        "remove the field, or run the pod under a kubelet with `cpuwarden agent`",
    )
