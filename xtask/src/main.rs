//! `cargo xtask COMMAND`: each command is one module of the library.

use clap::Parser;

/// Development tasks
#[derive(Parser)]
enum Command {
    Bench(xtask::bench::Args),
    Compare(xtask::compare::Args),
    Fixtures(xtask::fixtures::Args),
    Oracle(xtask::oracle::Args),
    Kernels(xtask::kernels::Args),
    Synth(xtask::synth::Args),
    VerifyHeaders(xtask::verify_headers::Args),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Bench(args) => xtask::bench::run(args),
        Command::Compare(args) => xtask::compare::run(args),
        Command::Fixtures(args) => xtask::fixtures::run(args),
        Command::Oracle(args) => xtask::oracle::run(args),
        Command::Kernels(args) => xtask::kernels::run(args),
        Command::Synth(args) => xtask::synth::run(args),
        Command::VerifyHeaders(args) => xtask::verify_headers::run(args),
    }
}
