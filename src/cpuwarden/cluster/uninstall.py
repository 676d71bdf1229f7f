"""`release --cluster`: once the agents are deleted, run a Job on each of their nodes that releases it.

A Job needs nothing more from us, so that of a node which is down is simply left for its return.
"""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from lightkube.types import PatchType

from cpuwarden.cluster.client import Api, ApiError, decode, if_found
from cpuwarden.cluster.credentials import find_credentials
from cpuwarden.cluster.informer import Informer
from cpuwarden.cluster.objects import NODES, ApiObject, owned_by
from cpuwarden.cluster.publisher import delete_report, delete_topology
from cpuwarden.cluster.retry import retried
from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.formats.documents import load_documents
from cpuwarden.formats.inputs import read_input
from cpuwarden.formats.values import convert, dig, within

# Since the last step forward. It is less than the five minutes for which Helm waits, so that we can say why.
_PATIENCE_S = 240.0
_PARTING_S = 20.0
_AGENTS = ("cpuwarden-agent", "cpuwarden-release")
# The name of the chart's hooks, our own Job among them, and that of the bindings which we make.
_HOOK, _BINDING = "cpuwarden-uninstall", "cpuwarden-uninstalling"
_RBAC = "rbac.authorization.k8s.io"
_AFFINITY = ("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
_SELECTORS = {"In": "{0} in ({1})", "NotIn": "{0} notin ({1})", "Exists": "{0}", "DoesNotExist": "!{0}"}


class _Condition(msgspec.Struct):
    type: str
    status: str


class _Status(msgspec.Struct):
    conditions: list[_Condition] = []
    active: int = 0


class _Object(ApiObject):
    """A Node or a Job."""

    status: _Status = msgspec.field(default_factory=_Status)

    def is_(self, condition: str) -> bool:
        return _Condition(condition, "True") in self.status.conditions


class _Requirement(msgspec.Struct):
    key: str
    operator: str
    values: list[str] = []


class JobTemplate:
    """A Job whose one term of node affinity says which nodes to release."""

    def __init__(self, path: Path) -> None:
        with within("", str(path)):
            documents = load_documents(read_input(path), str(path))
            self._job = dig(documents[0] if documents else None)
            namespace = dig(self._job, "metadata").get("namespace")
            term = _only_term(self._job)
            if self._job.get("kind") != "Job" or not isinstance(namespace, str) or not term:
                remedy = (
                    "give a Job with a namespace and one term of required node affinity, as the chart does"
                )
                raise InputError("this is not a Job for each node", remedy=remedy)
            wanted = convert(term.get("matchExpressions", []), list[_Requirement], "matchExpressions")
            if any(it.operator not in _SELECTORS for it in wanted):
                raise InputError("an operator is not known", remedy=f"choose from {', '.join(_SELECTORS)}")
        self.namespace = namespace
        self.selector = ",".join(_SELECTORS[it.operator].format(it.key, ",".join(it.values)) for it in wanted)

    def for_node(self, name: str, uid: str) -> dict[str, Any]:
        job = copy.deepcopy(self._job)
        job["metadata"] |= {
            "generateName": f"release-{name.replace('.', '-')[:44]}-",
            # The Job of a node that never returns goes with the Node.
            **owned_by("v1", "Node", name, uid),
        }
        term = _only_term(job)
        term.clear()
        term["matchFields"] = [{"key": "metadata.name", "operator": "In", "values": [name]}]
        return job


def _only_term(job: object) -> dict[str, Any]:
    terms = dig(job, "spec", "template", "spec", *_AFFINITY).get("nodeSelectorTerms")
    return terms[0] if isinstance(terms, list) and len(terms) == 1 and isinstance(terms[0], dict) else {}


async def release_cluster(job: Path, kubeconfig: Path | None, say: Callable[[str], None]) -> None:
    """Raises `WardenError` if a node that is up was not released."""
    template = JobTemplate(job)
    if (credentials := find_credentials(kubeconfig)) is None:
        raise InputError("there are no credentials for an API server", remedy="give --kubeconfig")
    async with Api(credentials) as api:
        await _Uninstall(api, template, say).run()


class _Account:
    """The hooks that our pod rests on. They must outlast Helm's patience, but not the work."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api, self._namespace = api, namespace
        self._role = f"/apis/{_RBAC}/v1/namespaces/{namespace}/roles/{_HOOK}"
        self._cluster_role = f"/apis/{_RBAC}/v1/clusterroles/{_HOOK}"
        self._kept = False

    async def keep(self) -> None:
        """The account goes with our Job, however that ends. What has no namespace cannot belong to a Job."""
        here = f"namespaces/{self._namespace}"
        job = await if_found(self._as_owner("batch/v1", "Job", f"/apis/batch/v1/{here}/jobs/{_HOOK}"))
        if job is None:
            return  # Somebody runs the command by hand.
        cluster_role = await self._as_owner(f"{_RBAC}/v1", "ClusterRole", self._cluster_role)
        for path, owner in (
            (f"/api/v1/{here}/serviceaccounts/{_HOOK}", job),
            (f"/api/v1/{here}/configmaps/{_HOOK}", job),
            (self._role, job),
            (f"/apis/scheduling.k8s.io/v1/priorityclasses/{_HOOK}", cluster_role),
        ):
            await self._api.send("PATCH", path, {"metadata": owner}, patch=PatchType.MERGE)
        for kind, path, owner in (
            ("Role", f"{here}/rolebindings", job),
            ("ClusterRole", "clusterrolebindings", cluster_role),
        ):
            binding = {
                "apiVersion": f"{_RBAC}/v1",
                "kind": f"{kind}Binding",
                "metadata": {"name": _BINDING, **owner},
                "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": _HOOK},
                "subjects": [{"kind": "ServiceAccount", "name": _HOOK, "namespace": self._namespace}],
            }
            await self._api.apply(f"/apis/{_RBAC}/v1/{path}/{_BINDING}", binding, force=True)
        self._kept = True

    async def give_up(self) -> None:
        """At once, since a Job that failed stays for its log."""
        for path in (self._role, self._cluster_role) if self._kept else ():
            with suppress(TimeoutError):
                async with asyncio.timeout(_PARTING_S):
                    await retried("delete our own role", partial(_delete, self._api, path))

    async def _as_owner(self, version: str, kind: str, path: str) -> dict[str, object]:
        return owned_by(version, kind, _HOOK, decode(await self._api.get(path), ApiObject).metadata.uid)


class _Uninstall:
    def __init__(self, api: Api, template: JobTemplate, say: Callable[[str], None]) -> None:
        self._api, self._template, self._say = api, template, say
        self._account = _Account(api, template.namespace)
        self._jobs = f"/apis/batch/v1/namespaces/{template.namespace}/jobs"
        self._waiting: dict[str, _Object] = {}
        """Nodes, by the name of their Job."""
        self._failed: list[str] = []

    async def run(self) -> None:
        # Not in a `finally`: a pod that is stopped has a successor, which needs the account.
        problem = await self._release_nodes()
        await self._account.give_up()
        if problem:
            raise WardenError(problem, remedy="see the warnings above, if there are any")
        if left := [*self._failed, *self._waiting]:
            remedy = f"see `kubectl --namespace {self._template.namespace} logs job/{left[0]}`"
            raise WardenError(
                f"these Jobs have not released their nodes: {', '.join(left[:20])}", remedy=remedy
            )

    async def _release_nodes(self) -> str:
        """Returns what kept it from starting every Job, if anything did."""
        namespace = f"namespaces/{self._template.namespace}"
        problem = "the API server does not let us keep our account; no node was released"
        try:
            async with asyncio.timeout(_PATIENCE_S) as self._patience:
                # Argo CD creates this pod and its role in no particular order.
                await retried("keep our account", self._account.keep)
                problem = (
                    "the agents are still installed, or the API server does not say; no node was released"
                )
                await self._outlast_agents("DaemonSets", f"/apis/apps/v1/{namespace}/daemonsets")
                await self._outlast_agents("pods", f"/api/v1/{namespace}/pods")
                problem = "not every node got its Job"
                for node in await retried("list the nodes", self._nodes):
                    await self._start(node)
                problem = ""
                await self._follow_jobs()
        except TimeoutError:
            if not problem:
                await self._excuse_nodes_that_went_down()
        return problem

    async def _outlast_agents(self, subject: str, path: str) -> None:
        """The kubelet never restarts a container of a pod that is being deleted."""
        staying: set[str] = set()
        fewer = asyncio.Event()

        def gone(uid: str) -> None:
            if uid in staying:
                staying.remove(uid)
                fewer.set()
                self._went_forward()

        def put(uid: str, body: msgspec.Raw) -> None:
            metadata = decode(body, ApiObject).metadata
            if metadata.labels.get("app.kubernetes.io/name") in _AGENTS and not metadata.deletion_timestamp:
                staying.add(uid)
            else:
                gone(uid)

        async with _listed(Informer(self._api, subject, path, put, gone)):
            while staying:
                fewer.clear()
                await fewer.wait()

    async def _start(self, node: _Object) -> None:
        name = node.metadata.name
        job = self._template.for_node(name, node.metadata.uid)
        created = await retried("create a Job", partial(self._api.send, "POST", self._jobs, job))
        self._waiting[decode(created, _Object).metadata.name] = node
        for delete in (delete_report, delete_topology):
            await retried("delete a node's report", partial(delete, self._api, name))
        self._went_forward()

    async def _follow_jobs(self) -> None:
        seen: asyncio.Queue[_Object | str] = asyncio.Queue()
        """Jobs, and the names of those that are gone."""
        names: dict[str, str] = {}

        def put(uid: str, body: msgspec.Raw) -> None:
            job = decode(body, _Object)
            names[uid] = job.metadata.name
            seen.put_nowait(job)

        def gone(uid: str) -> None:
            seen.put_nowait(names.pop(uid, ""))

        async with _listed(Informer(self._api, "Jobs", self._jobs, put, gone)):
            for name in self._waiting.keys() - names.values():
                seen.put_nowait(name)
            while self._waiting:
                job = await seen.get()
                await (self._miss(job) if isinstance(job, str) else self._look_at(job))

    async def _miss(self, job: str) -> None:
        """A Job goes with its Node. One that went otherwise may not have done its work."""
        if (node := self._waiting.get(job)) is None:
            return
        name = node.metadata.name
        namesakes = await retried("look for a node", partial(self._nodes, name))
        if any(it.metadata.uid == node.metadata.uid for it in namesakes):
            self._failed.append(job)
        else:
            self._say(f"{name} was deleted meanwhile")
        del self._waiting[job]
        self._went_forward()

    async def _look_at(self, job: _Object) -> None:
        name = job.metadata.name
        if (node := self._waiting.get(name)) is None:
            return
        if job.is_("Complete"):
            self._say(f"released {node.metadata.name}")
            await retried("delete a Job", partial(_delete, self._api, f"{self._jobs}/{name}"))
        elif job.is_("Failed"):
            self._failed.append(name)
        # Its pod must exist before the uninstall takes the service account away.
        elif job.status.active and not node.is_("Ready"):
            self._leave(name, node)
        else:
            return
        del self._waiting[name]
        self._went_forward()

    async def _excuse_nodes_that_went_down(self) -> None:
        try:
            ready = {node.metadata.uid for node in await self._nodes() if node.is_("Ready")}
        except ApiError:
            return
        for name in [name for name, node in self._waiting.items() if node.metadata.uid not in ready]:
            self._leave(name, self._waiting.pop(name))

    def _leave(self, job: str, node: _Object) -> None:
        self._say(f"{node.metadata.name} is not ready; the Job {job} will release it when it returns")

    async def _nodes(self, name: str = "") -> list[_Object]:
        query = (
            {"fieldSelector": f"metadata.name={name}"} if name else {"labelSelector": self._template.selector}
        )
        pages = self._api.pages(NODES, query)
        return [decode(item, _Object) async for page in pages for item in page.items or ()]

    def _went_forward(self) -> None:
        if not self._patience.expired():
            self._patience.reschedule(asyncio.get_running_loop().time() + _PATIENCE_S)


@asynccontextmanager
async def _listed(informer: Informer) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as tasks:
        following = tasks.create_task(informer.run())
        await informer.listed.wait()
        yield
        following.cancel()


async def _delete(api: Api, path: str) -> None:
    await if_found(api.send("DELETE", path, {"propagationPolicy": "Background"}))
