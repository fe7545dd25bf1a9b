"""Stands in for the module that PBS gives its hooks.

Run as `pbs.py HOOK`, it reads a recorded event from standard input, runs the hook, and prints what that changed.
"""

import json
import runpy
import sys
from typing import Dict, List, Optional

EXECJOB_BEGIN, EXECJOB_EPILOGUE, EXECHOST_PERIODIC, EXECJOB_LAUNCH, EXECJOB_ATTACH = 64, 256, 4096, 2048, 16384
EXECJOB_ABORT = 262144
LOG_WARNING = 4

recorded = json.load(sys.stdin)
calls: List[str] = []
used: List[str] = []


class Vnode:
    def __init__(self, name: str) -> None:
        self.resources_available: Dict[str, object] = {}


class Server:
    def vnodes(self) -> List[Vnode]:
        return list(current.vnode_list.values())


vnode = Vnode
server = Server
size = select = hold_types = str


class Resources:
    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text

    def __getitem__(self, name: str) -> Optional[str]:
        return dict(pair.partition("=")[::2] for pair in self.text.split(",")).get(name)

    def __setitem__(self, name: str, value: object) -> None:
        calls.append("limit " + name + "=" + str(value))


class Used(Resources):
    def __setitem__(self, name: str, value: object) -> None:
        used.append(name + "=" + str(value))


class Job:
    exec_vnode: str
    run_count: int
    Resource_List: "Resources"
    Execution_Time: Optional[int] = None
    Hold_Types: Optional[str] = None
    alt_id: Optional[str] = None

    def __init__(self) -> None:
        self.__dict__.update(recorded.get("job") or {})
        self.Resource_List = Resources(str(self.__dict__.get("Resource_List")))
        self.resources_used = Used(str(self.__dict__.get("resources_used") or ""))

    def in_ms_mom(self) -> bool:
        return bool(recorded["in_ms_mom"])

    def stdout_file(self) -> str:
        return str(recorded["stdout_file"])

    def stderr_file(self) -> str:
        return str(recorded["stderr_file"])

    def rerun(self) -> None:
        calls.append("rerun")


class Event:
    def __init__(self) -> None:
        self.type: int = recorded["type"]
        self.pid: int = recorded.get("pid", 0)
        self.job = Job()
        self.env: Dict[str, Optional[str]] = recorded.get("env") or {}
        self.vnode_list = {name: Vnode(name) for name in recorded["vnode_list"]}
        self.rejection = ""

    def reject(self, message: str) -> None:
        self.rejection = message
        raise SystemExit


current = Event()


def event() -> Event:
    return current


def get_local_nodename() -> str:
    return str(recorded["local_nodename"])


def logmsg(level: int, message: str) -> None:
    calls.append("log " + message)


def main() -> None:
    sys.modules["pbs"] = sys.modules[__name__]
    try:
        runpy.run_path(sys.argv[1])
    except SystemExit:
        assert current.rejection
    outcome = {
        "Rejection": current.rejection,
        "Calls": calls,
        "Used": used,
        # PBS cuts a value at its first comma without a backslash, and removes a variable that is None.
        "Env": {
            k: v.replace("\\,", "\0").split(",")[0].replace("\0", ",") for k, v in current.env.items() if v is not None
        },
        "Vnodes": {
            name: {k: str(value) for k, value in v.resources_available.items()}
            for name, v in current.vnode_list.items()
        },
        "Reason": current.job.alt_id,
        "RunCount": int(getattr(current.job, "run_count", 0)),
        "Delayed": current.job.Execution_Time is not None,
    }
    json.dump(outcome, sys.stdout)


if __name__ == "__main__":
    main()
