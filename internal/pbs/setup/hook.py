"""The MoM hook of gpulease. `gpulease setup pbs` installs it.

It decides nothing. It describes the event to a program, in NAME=VALUE fields that end
with NUL, and obeys the answer, which is lines of words between tabs.

Every job waits for this file twice. It imports nothing that pbs_python has not loaded
already: json and subprocess would each cost more than all the rest.
"""

import os
import resource
import time

import pbs

PROGRAM = "@PROGRAM@"
RESOURCE = "@RESOURCE@"
PERIODIC = "@PERIODIC@"  # "trial" while set-up only tries the hosts
EVENTS = {
    pbs.EXECJOB_BEGIN: "begin",
    pbs.EXECJOB_LAUNCH: "launch",
    pbs.EXECJOB_ATTACH: "attach",
    pbs.EXECJOB_ABORT: "abort",
    pbs.EXECJOB_EPILOGUE: "epilogue",
    pbs.EXECHOST_PERIODIC: PERIODIC,
}
TYPES = {"long": int, "float": float, "size": pbs.size}
JOB_FIELDS = (
    "id euser egroup Job_Name queue Account_Name exec_vnode exec_host2 schedselect run_count"
    " project run_version session_id Exit_status Join_Path Resource_List resources_used"
)
# What a job may have set itself, in place of a share's defaults.
SETTINGS = (
    "GPULEASE_DEFAULTS",
    "TF_FORCE_GPU_ALLOW_GROWTH",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
)


def describe(event: "pbs.Event") -> bytes:
    fields = {
        "format": 1,
        "event": EVENTS[event.type],
        "resource": RESOURCE,
        "node": pbs.get_local_nodename(),
        # At launch, our parent is the process that is about to become the job or task.
        "pid": event.pid if event.type == pbs.EXECJOB_ATTACH else os.getppid(),
    }
    if event.type != pbs.EXECHOST_PERIODIC:
        job = event.job
        fields.update((name, getattr(job, name, None)) for name in JOB_FIELDS.split())
        fields.update(primary=bool(job.in_ms_mom()), stdout=job.stdout_file(), stderr=job.stderr_file())
    if event.type == pbs.EXECJOB_LAUNCH:
        fields["settings"] = "\n".join(name + "=" + str(event.env[name]) for name in SETTINGS if name in event.env)
    text = "".join(name + "=" + str(value) + "\0" for name, value in fields.items() if value is not None)
    return text.encode("utf-8", "surrogateescape")


def lift_limits() -> bool:
    """Undo the job's limits, which a launch hook inherits. Return whether memory stays limited."""
    for limit in resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE, resource.RLIMIT_CPU:
        try:
            resource.setrlimit(limit, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        except (OSError, ValueError):  # root in a container
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    memory = resource.RLIMIT_AS, resource.RLIMIT_DATA
    return any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in memory)


def ask(question: bytes) -> str:
    # A 32-bit Go program reserves far less address space.
    program = PROGRAM + "32" if lift_limits() and os.path.exists(PROGRAM + "32") else PROGRAM
    its_input, to_program = os.pipe()
    from_program, its_output = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.dup2(its_input, 0)
            os.dup2(its_output, 1)
            os.execv(program, [program, "--pbs-hook"])
        finally:
            os._exit(127)
    os.close(its_input)
    os.close(its_output)
    with open(to_program, "wb") as pipe:
        pipe.write(question)
    with open(from_program, "rb") as reply:
        answer = reply.read()
    status = os.waitpid(pid, 0)[1]
    if status != 0:
        raise OSError(program + " ended with wait status " + str(status))
    return answer.decode("utf-8", "replace")


def without_program(event: "pbs.Event", error: OSError) -> str:
    """Answer for a program that is missing or has died: this host takes no GPU job."""
    pbs.logmsg(pbs.LOG_WARNING, "gpulease: " + str(error))
    node = pbs.get_local_nodename()
    if PERIODIC == "trial":
        verdict = "broken" if os.path.exists(PROGRAM) else "absent"
        return "set\t" + node + "\t" + RESOURCE + "_state\tstring\t" + verdict
    vnodes = [name for name in event.vnode_list.keys() if name.split("[")[0] == node]  # noqa: SIM118
    answer = ""
    if event.type in (pbs.EXECHOST_PERIODIC, pbs.EXECJOB_BEGIN):
        answer = "".join("set\t" + name + "\t" + RESOURCE + "\tlong\t0\n" for name in vnodes)
    if event.type in (pbs.EXECHOST_PERIODIC, pbs.EXECJOB_ABORT, pbs.EXECJOB_EPILOGUE):
        return answer
    amounts = str(event.job.exec_vnode).replace("_share=", "=").split(":" + RESOURCE + "=")[1:]
    if not os.path.exists(PROGRAM) and all(amount[:1] in "0-" for amount in amounts):
        return answer  # a job without GPUs, on a host without gpulease
    if event.type == pbs.EXECJOB_LAUNCH:
        answer += "rerun\n"
    return answer + "reject\t" + str(error)


def obey(event: "pbs.Event", verb: str, *words: str) -> None:
    if verb == "env":
        event.env[words[0]] = words[1].replace(",", "\\,")
    elif verb == "unset" and words[0] in event.env:
        event.env[words[0]] = None
    elif verb == "set":
        vnode, name, kind, value = words
        if vnode not in event.vnode_list:
            event.vnode_list[vnode] = pbs.vnode(vnode)
        event.vnode_list[vnode].resources_available[name] = TYPES.get(kind, str)(value)
    elif verb == "limit":
        event.job.Resource_List[words[0]] = pbs.size(words[1])
    elif verb == "used":
        try:
            event.job.resources_used[words[0]] = int(words[1])
        except Exception as error:  # the site has its own resource of that name, of another type
            pbs.logmsg(pbs.LOG_WARNING, "gpulease: " + words[0] + " is not reported: " + str(error))
    elif verb == "run_count":
        event.job.run_count = int(words[0])
    elif verb == "delay":
        event.job.Execution_Time = int(time.time()) + int(words[0])
    elif verb == "reason" and str(event.job.alt_id or "gpulease").startswith("gpulease"):  # another hook's stays
        event.job.alt_id = words[0]
    elif verb == "hold":
        event.job.Hold_Types = pbs.hold_types("u")
    elif verb == "rerun":
        event.job.rerun()
    elif verb == "reject":
        event.reject("gpulease: " + words[0])


def main() -> None:
    event = pbs.event()
    if event.type not in EVENTS:
        return  # once someone changes its freq, OpenPBS 23 also runs a MoM's hook on the server
    try:
        answer = ask(describe(event))
    except OSError as error:
        answer = without_program(event, error)
    for line in answer.split("\n"):
        obey(event, *line.split("\t"))


main()
