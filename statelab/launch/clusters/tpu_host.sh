#!/bin/bash
# tpu_host.sh RESTARTS WORKDIR ARGUMENT...: start the run on this host unless it is under way
# or over, and follow its log. The run outlives the connection; calling again only follows.
# Exits with 0 (finished), 101 (failed) or 102 (bad input), which ssh and gcloud never use.
restarts=$1 workdir=$2
shift 2

run() {
  trap '' HUP
  while true; do
    bash statelab/launch/clusters/start.sh "$@"
    case $? in
      0) outcome=0; break ;;
      2) outcome=102; break ;;
      143) ;;
      *) outcome=101; ((restarts-- > 0)) || break ;;
    esac
    echo "statelab: resuming on $HOSTNAME"
  done
  gcloud storage cp log "$workdir/launch/$HOSTNAME.log" --no-user-output-enabled
  echo "$outcome" >outcome
}

touch log
{ flock --nonblock 9 && [ ! -e outcome ] && { run "$@" </dev/null >>log 2>&1 & }; } 9>lock
flock lock true </dev/null >/dev/null 2>&1 &
tail --pid=$! --lines=+1 --sleep-interval=0.2 --follow log
exit "$(cat outcome 2>/dev/null || echo 1)"
