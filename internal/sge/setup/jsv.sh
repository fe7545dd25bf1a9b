#!/bin/sh
# The client JSV of gpulease. "gpulease setup sge" writes it, and --undo removes it.
# It passes the requests of GPU jobs to gpulease. Where that is missing or fails, the job is accepted as it is.
program=@PROGRAM@
reading='' client=''
while read -r line; do
	case $reading:$line in
	:START)
		reading=yes parameters=
		echo STARTED
		;;
	:QUIT) exit 0 ;;
	yes:BEGIN)
		case $parameters in
		*@RESOURCE@* | *@SHORTCUT@=*) answer=$(printf '%s' "$parameters" | "$program" jsv 2>/dev/null) || answer= ;;
		*) answer= ;;
		esac
		printf '%s\n' "${answer:-RESULT STATE ACCEPT}"
		reading=
		# These clients have one job. They sleep for up to a second if they find their JSV still running.
		case $client in qsub | qrsh) exit 0 ;; esac
		;;
	'yes:PARAM '*)
		line=${line#PARAM }
		case $line in 'CLIENT '*) client=${line##* } ;; esac
		case ${line%% *} in
		CLIENT | ac | *l_hard | l_soft | q_hard | pe_name | pe_min | ar | R | w) parameters="$parameters$line
" ;;
		esac
		;;
	esac
done
