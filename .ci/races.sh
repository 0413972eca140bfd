#!/usr/bin/env bash
# races.sh BUILD_DIR: runs the tests of threaded code from a build with -DBATON_SANITIZE=thread, with the python3 on
# PATH. Reports go to files, so that one counts even if its process is a child, or is killed by its test.
set -euo pipefail
build=$(realpath "$1")
cd "$(dirname "$0")/.."

reports=$build/races
rm -rf "$reports"
mkdir "$reports"
export TSAN_OPTIONS="suppressions='$PWD/.ci/races.supp' log_path='$reports/process'" BATON_BIN=$build/bin

# With vm.mmap_rnd_bits at 32, libraries may land where the sanitizer's shadow memory goes. Some containers forbid
# turning ASLR off, and then the host's setting decides.
launch=(setarch --addr-no-randomize)
"${launch[@]}" true 2>/dev/null || launch=()

result=0
"${launch[@]}" ctest --test-dir "$build" --output-on-failure --no-tests=error \
    --tests-regex '^(jobs_jobs|kernels_group|kvtransfer_transfer|rpc_calls)_test$' || result=$?
"${launch[@]}" python3 -m pytest --quiet tests/e2e/test_threads.py || result=$?
if grep --recursive --no-filename '' "$reports"; then result=1; fi
exit $result
