#!/usr/bin/env bash
# Everything that is worth doing on a GPU, most valuable first: CUDA's parts in under 8 minutes, and then wgpu's in under 8.
# The GPU's machine needs no Rust.
#
#   xtask/on-gpu.sh pack BUNDLE [SD_CPP]  builds the programs, and copies them and this script to the folder BUNDLE;
#                                         SD_CPP is the program built from xtask/peers/sd_cpp_peer.c
#   BUNDLE/on-gpu.sh run RESULTS          writes one file for each part to the folder RESULTS, as it goes
#   BUNDLE/on-gpu.sh rehearse RESULTS     the same on tiny work and with no time limits, for an emulator
#
# PARTS="wgpu cuda-tests" chooses backends or single parts. One that fails, or runs out of time, stops only itself.
# ADAPTER=wgpu:1 checks, tunes and times another adapter than the first, on which the kernel tests always run.
set -uo pipefail

pack() {
    local bundle=$1 sd_cpp=${2:-}
    mkdir -p "$bundle" && cp "$0" "$bundle/" || return
    if [[ $sd_cpp ]]; then
        cp "$sd_cpp" "$bundle/sd_cpp_peer" || return
    fi
    cargo build --release --locked --message-format json-render-diagnostics \
        -p ggdit -p xtask -p ggml-kernels --bins --test backends |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' |
        while read -r program; do
            # A test program's name ends in a hash.
            local name=${program##*/}
            cp "$program" "$bundle/${name%%-*}" || exit
        done
}

# examine GGDIT DEVICE. `doctor` exits 0 whatever it finds.
examine() {
    "$1" doctor --device "$2" | awk '{ print } /checks of its kernels passed/ { passed = 1 } END { exit !passed }'
}

# test_kernels TESTS BACKEND. Without a GPU, each test passes by skipping itself.
test_kernels() {
    "$1" "$2" 2>&1 | awk '{ print } /SKIPPED/ { skipped = 1 } END { exit skipped }'
}

# The checks of `doctor` reach every kernel's edges, and are small enough to be watched.
sanitize() {
    command -v compute-sanitizer >/dev/null || return 127
    local status=0 tool settings
    for tool in memcheck synccheck racecheck; do
        for settings in "" kernels=mma,sums=f16; do
            echo "== $tool, GGDIT_CUDA=$settings"
            GGDIT_CUDA=$settings compute-sanitizer --tool $tool --error-exitcode 1 "$1" doctor --device cuda || status=1
        done
    done
    return $status
}
export -f examine test_kernels sanitize

# part BACKEND-NAME SECONDS COMMAND...
part() {
    local name=$1 seconds=$2 start=$SECONDS verdict
    shift 2
    local chosen=" ${PARTS:-$name} " backend=${name%%-*}
    [[ $chosen == *" $name "* || $chosen == *" $backend "* ]] || return 0
    timeout --kill-after 5 $((is_rehearsal ? 0 : seconds)) bash -o pipefail -c '"$@"' - "$@" >"$results/$name.txt" 2>&1
    case $? in
        0) verdict=passed ;;
        124 | 137) verdict="ran out of time" ;;
        127) verdict="is not installed" ;;
        *) verdict=FAILED ;;
    esac
    [[ $verdict == passed || $verdict == "is not installed" ]] || status=1
    echo "$name $verdict after $((SECONDS - start)) s" | tee -a "$results/summary.txt"
}

cuda_parts() {
    local size=(--milliseconds 200)
    ((is_rehearsal)) && size=(--tiny)
    part cuda-doctor 40 examine "$bundle/ggdit" cuda
    part cuda-tests 60 test_kernels "$bundle/backends" cuda
    part cuda-tuner 60 "$bundle/ggdit" bench --tune --device cuda
    part cuda-bench 220 "$bundle/xtask" bench --bin "$bundle/ggdit" "${size[@]}"
    part cuda-sanitizer 70 sanitize "$bundle/ggdit"
}

wgpu_parts() {
    local adapter=${ADAPTER:-wgpu} work=(--side 1024 --layers 36)
    ((is_rehearsal)) && work=(--side 16 --layers 1 --repeats 1)
    [[ -f $bundle/sd_cpp_peer ]] && work+=(--sd-cpp "$bundle/sd_cpp_peer")
    part wgpu-doctor 40 examine "$bundle/ggdit" "$adapter"
    part wgpu-tests 90 test_kernels "$bundle/backends" wgpu
    part wgpu-tuner 60 "$bundle/ggdit" bench --tune --device "$adapter"
    part wgpu-compare 270 "$bundle/xtask" compare --bin "$bundle/ggdit" --device "$adapter" "${work[@]}"
}

run() {
    local results=$1 is_rehearsal=$2 status=0 bundle
    bundle=$(dirname "$0")
    mkdir -p "$results" || return
    : >"$results/summary.txt"
    # The tuner's winners must not stay behind on someone else's machine.
    GGDIT_HOME=$(mktemp -d) || return
    # Nor must the models of a part that is stopped.
    export GGDIT_HOME TMPDIR=$GGDIT_HOME PYTHONUNBUFFERED=1

    cuda_parts
    wgpu_parts

    rm -r "$GGDIT_HOME"
    return $status
}

case ${1:-}:$# in
    pack:2 | pack:3) pack "${@:2}" ;;
    run:2) run "$2" 0 ;;
    rehearse:2) run "$2" 1 ;;
    *) sed -nE '2,11s/^# ?//p' "$0" >&2 && exit 2 ;;
esac
