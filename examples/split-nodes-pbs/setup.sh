#!/bin/sh
# Run as root on the server, then on each node. Add --apply once the plan looks right.
exec gpulease setup pbs --classic --split-nodes --cores 16 --gpus 4 "$@"
