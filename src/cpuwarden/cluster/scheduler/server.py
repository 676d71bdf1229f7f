"""The extender as kube-scheduler calls it: JSON over HTTP, with the capitalised keys of its Go types."""

import asyncio
import logging
import os
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated

import msgspec
from aiohttp import web

from cpuwarden.cluster.client import Api
from cpuwarden.cluster.credentials import Credentials
from cpuwarden.cluster.informer import Informer
from cpuwarden.cluster.objects import UNFINISHED_PODS
from cpuwarden.cluster.report import READ_REMEDIES, REPORTS
from cpuwarden.cluster.retry import outlive_faults
from cpuwarden.cluster.scheduler.extender import Extender, with_hint
from cpuwarden.cluster.scheduler.fleet import Fleet
from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.core.pods import Pod
from cpuwarden.core.request import may_want_cpus
from cpuwarden.formats.address import Address
from cpuwarden.formats.pods import PODS, read_pod

_log = logging.getLogger(__name__)

_MAX_REQUEST_BYTES = 32 * 2**20
_CATCH_UP_S = 3.0
_POLL_S = 0.05
# The scheduler asks about one pod at a time, so all others wait for the answer.
_LONGEST_QUESTION_S = 2.0
_TURN_S = 0.01
TOO_SLOW = "cpuwarden: time ran out before this node was tried; give the pod fewer containers"

# These become part of a URL.
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9][a-z0-9.-]*\Z")]


class _Question(msgspec.Struct, rename="pascal"):
    pod: msgspec.Raw
    node_names: list[str] | None = None


class _Victim(msgspec.Struct):
    uid: str = msgspec.field(name="UID")


class _Victims(msgspec.Struct, rename="pascal"):
    pods: list[_Victim] | None = None
    budget_violations: int = msgspec.field(default=0, name="NumPDBViolations")


class _Preemption(msgspec.Struct, rename="pascal"):
    pod: msgspec.Raw
    node_name_to_meta_victims: dict[str, _Victims] | None = None


class _Binding(msgspec.Struct, rename="pascal"):
    pod_name: _Name
    pod_namespace: _Name
    node: _Name
    pod_uid: str = msgspec.field(name="PodUID")


class Verbs:
    """From a request's body to the value that answers it."""

    def __init__(self, extender: Extender, is_current: Callable[[], bool]) -> None:
        self._extender = extender
        self._is_current = is_current

    async def filter(self, body: bytes) -> object:
        pod, names = await self._read_question(body)
        failed: dict[str, str] = {}
        left = await _in_turns(pod, names, lambda some: failed.update(self._extender.filter(pod, some)))
        failed |= dict.fromkeys(left, TOO_SLOW)
        # Unresolvable, because the scheduler chooses victims by counts, which are not what is wrong here.
        return {
            "NodeNames": [name for name in names if name not in failed],
            "FailedAndUnresolvableNodes": failed,
        }

    async def prioritize(self, body: bytes) -> object:
        pod, names = await self._read_question(body)
        scores: dict[str, int] = {}
        await _in_turns(pod, names, lambda some: scores.update(self._extender.prioritize(pod, some)))
        return [{"Host": name, "Score": scores.get(name, 0)} for name in names]

    async def preempt(self, body: bytes) -> object:
        request = msgspec.json.decode(body, type=_Preemption)
        pod, candidates = with_hint(read_pod(request.pod).pod, ""), request.node_name_to_meta_victims or {}
        await self._catch_up(pod)
        uids = {name: [victim.uid for victim in victims.pods or ()] for name, victims in candidates.items()}
        useful: list[str] = []

        def judge(some: Sequence[str]) -> None:
            useful.extend(self._extender.preempt(pod, {name: uids[name] for name in some}))

        await _in_turns(pod, list(uids), judge)
        return {"NodeNameToMetaVictims": {name: candidates[name] for name in useful}}

    async def bind(self, body: bytes) -> object:
        request = msgspec.json.decode(body, type=_Binding)
        pod = await self._extender.find_pod(request.pod_namespace, request.pod_name, request.pod_uid)
        await self._catch_up(pod)
        await self._extender.bind(pod, request.node)
        return {}

    async def _read_question(self, body: bytes) -> tuple[Pod, Sequence[str]]:
        request = msgspec.json.decode(body, type=_Question)
        if request.node_names is None:
            raise InputError(
                "the request has no NodeNames", remedy="set nodeCacheCapable: true for this extender"
            )
        pod = with_hint(read_pod(request.pod).pod, "")
        await self._catch_up(pod)
        return pod, request.node_names

    async def _catch_up(self, pod: Pod) -> None:
        """With half a picture, a node with an agent would pass for one without, or a full one for empty."""
        deadline = time.monotonic() + _CATCH_UP_S
        while may_want_cpus(pod) and not self._is_current():
            if time.monotonic() > deadline:
                raise WardenError("cpuwarden's extender has not read the cluster yet", remedy="see its log")
            await asyncio.sleep(_POLL_S)


async def _in_turns(pod: Pod, names: Sequence[str], work: Callable[[Sequence[str]], None]) -> Sequence[str]:
    """Work through the nodes, letting watches and bindings in between. Returns those that time left out."""
    if not may_want_cpus(pod):
        work(names)
        return ()
    started = turn_started = time.monotonic()
    # The scheduler's next try then reaches other nodes.
    names = random.sample(names, len(names))
    for done, name in enumerate(names, 1):
        work([name])
        if (now := time.monotonic()) - started > _LONGEST_QUESTION_S:
            return names[done:]
        if now - turn_started > _TURN_S:
            await asyncio.sleep(0)
            turn_started = now
    return ()


def make_app(verbs: Verbs) -> web.Application:
    app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
    # Only two of the answers have a field for an error. For the others a status must say it.
    app.router.add_post("/filter", _handler(verbs.filter, error_status=200))
    app.router.add_post("/bind", _handler(verbs.bind, error_status=200))
    app.router.add_post("/prioritize", _handler(verbs.prioritize, error_status=503))
    app.router.add_post("/preempt", _handler(verbs.preempt, error_status=503))
    return app


def _handler(
    verb: Callable[[bytes], Awaitable[object]], error_status: int
) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            answer, status = await verb(await request.read()), 200
        except msgspec.DecodeError as error:
            answer, status = {"Error": f"this is not a request from kube-scheduler: {error}"}, 400
        except WardenError as error:
            answer, status = {"Error": str(error)}, error_status
        return web.Response(body=msgspec.json.encode(answer), status=status, content_type="application/json")

    return handle


async def serve(credentials: Credentials, address: Address) -> None:
    """Until cancelled."""
    fleet = Fleet(time.time)
    async with Api(credentials) as api:
        extender = Extender(api, fleet)
        reports = Informer(
            api, "NodeCPUReports", REPORTS, fleet.put_report, fleet.drop_report, remedies=READ_REMEDIES
        )
        pods = Informer(api, "pods", PODS, fleet.put_pod, fleet.drop_pod, UNFINISHED_PODS)
        verbs = Verbs(extender, lambda: reports.current and pods.current)
        runner = web.AppRunner(make_app(verbs), access_log=None, shutdown_timeout=_CATCH_UP_S)
        await runner.setup()
        try:
            await _listen(runner, address)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(reports.run())
                tasks.create_task(pods.run())
                tasks.create_task(outlive_faults("settle bindings", extender.keep_settling))
                await reports.listed.wait()
                await pods.listed.wait()
                _log.info("ready; nodes with a report: %d", len(fleet.nodes))
        finally:
            await runner.cleanup()


async def _listen(runner: web.AppRunner, address: Address) -> None:
    try:
        await web.TCPSite(runner, address.host, address.port).start()
    except OSError as error:
        problem = f"cannot listen on {address}: {os.strerror(error.errno or 0)}"
        raise WardenError(problem, remedy="choose another port with --listen") from error
    _log.info("listening on %s", address)
