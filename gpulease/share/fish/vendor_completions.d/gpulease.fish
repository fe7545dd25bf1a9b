# fish completion for gpulease

# Succeeds if the words so far, without flags, match the pattern.
function __gpulease_at --argument-names pattern
    set -l words (commandline -opc | string match -v -- '-*')
    set -e words[1]
    string match -q -- $pattern "$words"
end

complete -c gpulease -s h -l help -d 'Print the help'
complete -c gpulease -l version -d 'Print the version'

complete -c gpulease -n '__gpulease_at ""' -f -a status -d 'Show the GPUs of this host or of the cluster'
complete -c gpulease -n '__gpulease_at ""' -f -a why -d 'Say why a job waits'
complete -c gpulease -n '__gpulease_at ""' -f -a env -d 'Print the GPU variables of a job'
complete -c gpulease -n '__gpulease_at ""' -f -a usage -d 'Report GPU-hours and efficiency'
complete -c gpulease -n '__gpulease_at ""' -f -a setup -d 'Set up a scheduler or a shared machine'
complete -c gpulease -n '__gpulease_at ""' -f -a doctor -d 'Check this host and the cluster'
complete -c gpulease -n '__gpulease_at ""' -f -a drain -d 'Take GPUs out of service'
complete -c gpulease -n '__gpulease_at ""' -f -a resume -d 'Put GPUs back into service'
complete -c gpulease -n '__gpulease_at ""' -f -a release -d 'End a claim, or drop a lease'
complete -c gpulease -n '__gpulease_at ""' -f -a reserve -d 'Keep GPUs for a user or a group'
complete -c gpulease -n '__gpulease_at ""' -f -a manual -d 'Print a man page'
complete -c gpulease -n '__gpulease_at ""' -f -a completion -d 'Print a completion script'

complete -c gpulease -n '__gpulease_at "status*"' -l cluster -d 'Show every host'
complete -c gpulease -n '__gpulease_at "status*"' -l json -d 'Print JSON'
complete -c gpulease -n '__gpulease_at "status*"' -l html -d 'Print a web page'
complete -c gpulease -n '__gpulease_at "status*"' -s w -l watch -d 'Repeat until Ctrl-C'

complete -c gpulease -n '__gpulease_at "env*"' -l shell -x -a 'auto sh csh' -d 'The syntax to print'
complete -c gpulease -n '__gpulease_at "env*"' -l profile -d 'Print nothing outside a job'

complete -c gpulease -n '__gpulease_at "usage*"' -l by -x -a 'job user host project account group queue model month' -d 'What gets a row'
complete -c gpulease -n '__gpulease_at "usage*"' -l since -x -d 'Only jobs that ended at or after this'
complete -c gpulease -n '__gpulease_at "usage*"' -l until -x -d 'Only jobs that ended before this'
complete -c gpulease -n '__gpulease_at "usage*"' -l user -x -a '(__fish_complete_users)' -d 'Only jobs of these users'
complete -c gpulease -n '__gpulease_at "usage*"' -l csv -d 'Print CSV'
complete -c gpulease -n '__gpulease_at "usage*"' -l json -d 'Print JSON'

complete -c gpulease -n '__gpulease_at setup' -f -a 'sge pbs host'
complete -c gpulease -n '__gpulease_at "setup *"' -l undo -d 'Take gpulease out again'
complete -c gpulease -n '__gpulease_at "setup *"' -l apply -d 'Make the changes'
complete -c gpulease -n '__gpulease_at "setup sge*"' -l queue -x -d 'The queues that reach the GPU hosts'
complete -c gpulease -n '__gpulease_at "setup sge*"' -l per -x -a 'job slot' -d 'What a request counts for'
complete -c gpulease -n '__gpulease_at "setup sge*"' -l replace -d 'Replace the prolog and epilog'
complete -c gpulease -n '__gpulease_at "setup sge*"' -l force -d 'Go ahead although some jobs would not run as before'
complete -c gpulease -n '__gpulease_at "setup pbs*"' -l classic -d 'Use prologue and epilogue scripts'
complete -c gpulease -n '__gpulease_at "setup pbs*"' -l split-nodes -d 'Split each node into a CPU and a GPU vnode'
complete -c gpulease -n '__gpulease_at "setup pbs*"' -l cores -x -d 'The cores of a node'
complete -c gpulease -n '__gpulease_at "setup pbs*"' -l gpus -x -d 'The GPUs of a node'
complete -c gpulease -n '__gpulease_at "setup pbs*"' -l gpu-vnode-mem -x -d 'The main memory for jobs with GPUs'
complete -c gpulease -n '__gpulease_at "setup pbs*"' -l force -d 'Go ahead although some jobs would not run as before'

complete -c gpulease -n '__gpulease_at "drain*"' -l reason -x -d 'Why, for status to show'
complete -c gpulease -n '__gpulease_at "drain*"' -l host -x -d 'Do it on that host'
complete -c gpulease -n '__gpulease_at "resume*"' -l host -x -d 'Do it on that host'
complete -c gpulease -n '__gpulease_at "reserve*"' -l for -x -d 'The user or group'
complete -c gpulease -n '__gpulease_at "reserve*"' -l from -x -d 'The start'
complete -c gpulease -n '__gpulease_at "reserve*"' -l until -x -d 'The end'
complete -c gpulease -n '__gpulease_at "reserve*"' -l note -x -d 'What the GPUs are for'
complete -c gpulease -n '__gpulease_at "reserve*"' -l list -d 'List the reservations'
complete -c gpulease -n '__gpulease_at "reserve*"' -l cancel -x -d 'Cancel a reservation'
complete -c gpulease -n '__gpulease_at "release*"' -l force -d 'Also if the job still runs'

complete -c gpulease -n '__gpulease_at completion' -f -a 'bash zsh fish'
complete -c gpulease -n '__gpulease_at manual; or __gpulease_at "completion *"' -f -a 'gpulease qwrap'
