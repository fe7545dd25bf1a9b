# fish completion for qwrap

# Succeeds until the command begins. The flags in the list take the next word as their value.
function __qwrap_in_flags
    set -l skip 1
    for word in (commandline -opc)
        if test $skip = 1
            set skip 0
        else if contains -- $word -n --count --gpu --pick --min-memory --min-free --memory --model --min-capability \
                --busy --timeout --tries --delay --check-with --time --note --status --follow --wait --cancel
            set skip 1
        else if not string match -qr -- '^-[^-]|^--.' $word
            return 1
        end
    end
    return 0
end

complete -c qwrap -n __qwrap_in_flags -f -a '(__fish_complete_command)'
complete -c qwrap -n __qwrap_in_flags -f -a submit -d 'Submit a script to run under qwrap'
complete -c qwrap -n __qwrap_in_flags -s n -l count -x -d 'Take this many GPUs'
complete -c qwrap -n __qwrap_in_flags -l gpu -x -d 'Take these GPUs'
complete -c qwrap -n __qwrap_in_flags -l pick -x -a 'auto memory share processes packed' -d 'Which GPUs to prefer'
complete -c qwrap -n __qwrap_in_flags -l min-memory -x -d 'Only GPUs with this much memory'
complete -c qwrap -n __qwrap_in_flags -l min-free -x -d 'Only GPUs with this much memory unused'
complete -c qwrap -n __qwrap_in_flags -l model -x -d 'Only GPUs of this model'
complete -c qwrap -n __qwrap_in_flags -l min-capability -x -d 'Only GPUs of this compute capability or more'
complete -c qwrap -n __qwrap_in_flags -l whole -d 'Never a MIG slice'
complete -c qwrap -n __qwrap_in_flags -l memory -x -d 'Take a share of one GPU, with this much memory'
complete -c qwrap -n __qwrap_in_flags -l no-display -d 'Never a GPU that drives a display'
complete -c qwrap -n __qwrap_in_flags -l share -d 'Run on the least-used GPU when none is free'
complete -c qwrap -n __qwrap_in_flags -l busy -x -a 'auto wait resub requeue fail' -d 'What to do when no GPU is free'
complete -c qwrap -n __qwrap_in_flags -l timeout -x -d 'Wait at most this long'
complete -c qwrap -n __qwrap_in_flags -l tries -x -d 'Resubmit or requeue at most this often'
complete -c qwrap -n __qwrap_in_flags -l delay -x -d 'The delay of the first retry'
complete -c qwrap -n __qwrap_in_flags -l shell -d 'Hold GPUs for an interactive shell'
complete -c qwrap -n __qwrap_in_flags -l cpu -d 'Run with no GPU and a low priority'
complete -c qwrap -n __qwrap_in_flags -l per-rank -d 'Give each local MPI rank one GPU'
complete -c qwrap -n __qwrap_in_flags -l inside -d 'Test whether this runs under qwrap'
complete -c qwrap -n __qwrap_in_flags -l check -d 'Run the health check before and after'
complete -c qwrap -n __qwrap_in_flags -l check-with -r -d 'Use this program as the health check'
complete -c qwrap -n __qwrap_in_flags -l literal -d 'Leave placeholders in the arguments alone'
complete -c qwrap -n __qwrap_in_flags -l no-guests -d 'Let no command with --share onto these GPUs'
complete -c qwrap -n __qwrap_in_flags -l time -x -d 'End the command after this long'
complete -c qwrap -n __qwrap_in_flags -l note -x -d 'Say what the GPUs are for'
complete -c qwrap -n __qwrap_in_flags -l detach -d 'Wait and run in the background'
complete -c qwrap -n __qwrap_in_flags -l list -d 'List your detached commands'
complete -c qwrap -n __qwrap_in_flags -l status -x -d 'Show the state of detached commands'
complete -c qwrap -n __qwrap_in_flags -l follow -x -d 'Print the log of a detached command'
complete -c qwrap -n __qwrap_in_flags -l wait -x -d 'Wait for a detached command'
complete -c qwrap -n __qwrap_in_flags -l cancel -x -d 'End detached commands'
complete -c qwrap -n __qwrap_in_flags -s q -l quiet -d 'Print warnings and errors only'
complete -c qwrap -n __qwrap_in_flags -s h -l help -d 'Print the help'
complete -c qwrap -n __qwrap_in_flags -l version -d 'Print the version'
