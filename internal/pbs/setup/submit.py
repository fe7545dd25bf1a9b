"""The submission hook of gpulease. `gpulease setup pbs` installs it.

It decides nothing. It describes a job's request for GPUs to a program, and obeys the answer.
If that program is missing or fails, the job is accepted as it is.
"""

import subprocess

import pbs

PROGRAM = "@PROGRAM@"
RESOURCE = "@RESOURCE@"
COUNTERS = "@COUNTERS@"
HOSTS = "@HOSTS@"  # the kinds that set-up has found, since the whole server waits while a hook lists the vnodes
TYPES = {"select": pbs.select, "long": int}


def current_hosts() -> str:
    return " ".join({str(vnode.resources_available[RESOURCE + "_kinds"] or "") for vnode in pbs.server().vnodes()})


def ask(request: str, hosts: str) -> "list[list[str]]":
    question = "\0".join((RESOURCE, COUNTERS, hosts, request)).encode("utf-8", "surrogateescape")
    try:
        done = subprocess.run([PROGRAM, "pbs-submit"], input=question, stdout=subprocess.PIPE, timeout=5, check=False)
    except (OSError, subprocess.SubprocessError) as error:
        pbs.logmsg(pbs.LOG_WARNING, "gpulease: " + str(error))
        return []
    return [line.split("\t") for line in done.stdout.decode("utf-8", "replace").splitlines()]


def main() -> None:
    event = pbs.event()
    asked = event.job.Resource_List
    names = ["select", *(RESOURCE + end for end in ("", "_mem", "_type", "_cc", "_whole", "_share"))]
    request = "\0".join(name + "=" + str(asked[name]) for name in names if asked[name] is not None)
    if RESOURCE not in request or request == RESOURCE + "=1" or asked["nodes"] is not None:
        return
    answer = ask(request, HOSTS)
    if answer and answer[0][0] == "reject":
        answer = ask(request, current_hosts())
    for verb, *words in answer:
        if verb == "reject":
            event.reject("gpulease: " + words[0])
        elif verb == "unset":
            asked[words[0]] = None
        elif verb == "set":
            asked[words[0]] = TYPES.get(words[1], str)(words[2])


main()
