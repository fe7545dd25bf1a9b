# Gives a csh or tcsh login the GPUs of the job that it runs in. Link it into /etc/profile.d, or on Debian /etc/csh/login.d.
# Needed where no hook can set a job's variables: bare qrsh, qlogin, and PBS's classic prologue.
# Outside a job it does nothing.
eval "`/bin/sh -c 'exec /usr/bin/env -i @PREFIX@/bin/gpulease env --profile --shell csh 2>/dev/null'`"
