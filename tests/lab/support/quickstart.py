"""docs/quickstart.md, followed as its reader would follow it."""

import re
import shutil
from pathlib import Path

from lab import agent_image, busybox_image
from lab.layout import CHECKOUT, NEEDS, OUT
from tests.lab.support.guest import sh

PAGE = CHECKOUT / "docs/quickstart.md"
FOLDER = Path("/run/quickstart")
# Emulation makes Go's usual ways slow, as for the daemons.
CLIENT_SETTINGS = {"HOME": "/run", "GOGC": "400", "GOMAXPROCS": "1", "GODEBUG": "asyncpreemptoff=1"}
SUBSTITUTIONS = {
    # The guest has no registry and no pod network.
    "REGISTRY/cpuwarden:TAG": agent_image.IMAGE,
    "image: busybox": f"image: {busybox_image.IMAGE}",
    "\nspec:\n": "\nspec:\n  hostNetwork: true\n",
    # Helm is slow to parse the API server's whole schema under emulation.
    "helm install": "helm install --disable-openapi-validation",
    "helm upgrade": "helm upgrade --disable-openapi-validation",
}


def steps():
    """The language and the text of each code block, by the number of its section."""
    sections = re.findall(r"^## (\d+)\. (.*?)(?=^## |\Z)", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    return {int(step): re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL) for step, text in sections}


class Reader:
    """`printed` has each command block's output by step, and `samples` pairs the page's with the real one."""

    def __init__(self, kubeconfig):
        shutil.copytree(CHECKOUT / "charts", FOLDER / "charts")
        (FOLDER / "variables").touch()
        path = f"{NEEDS}/helm:{Path(shutil.which('kubectl')).parent}:/usr/bin"
        self._env = CLIENT_SETTINGS | {"KUBECONFIG": str(kubeconfig), "PATH": path}
        self.printed = {}
        self.samples = []

    def follow(self, step):
        printed = self.printed[step] = []
        for language, text in steps()[step]:
            if language == "sh":
                printed.append(self._run(text))
            elif language == "yaml":
                (FOLDER / re.match(r"# (\S+)\n", text)[1]).write_text(text)
            else:
                self.samples.append((text, printed[-1]))
        return printed

    def _run(self, commands):
        for theirs, ours in SUBSTITUTIONS.items():
            commands = commands.replace(theirs, ours)
        # One block's variables are there for the next, as in one terminal.
        script = f"exec 2>&1\n. ./variables\n{commands}export -p >variables"
        output = sh("sh", "-aec", script, cwd=FOLDER, env=self._env, timeout=700)
        with (OUT / "quickstart.log").open("a") as log:
            print(f"$ {commands}{output}", file=log)
        return output
