//! The `ggdit` command: arguments in, the library's results out.
//!
//! The Python package compiles this file as a module, and calls [`run_words`].

pub(crate) mod bench;
pub(crate) mod doctor;
pub(crate) mod generate;
pub(crate) mod hints;
pub(crate) mod inspect;
pub(crate) mod inspect_picture;
pub(crate) mod install;
pub(crate) mod interrupt;
pub(crate) mod model_args;
pub(crate) mod probe;
pub(crate) mod progress;
pub(crate) mod quantize;
pub(crate) mod recorded;
pub(crate) mod request_args;
#[cfg(feature = "server")]
pub(crate) mod serve;
pub(crate) mod size_args;
pub(crate) mod spelling;
pub(crate) mod store;
pub(crate) mod survey;
pub(crate) mod table;
pub(crate) mod terminal;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};

/// The shell's convention for a command that a closed pipe ended.
const CUT_OFF: u8 = 141;

const EXAMPLES: &str = "\
Examples:
  ggdit generate \"a red circle on a blue background\" --model demo
  ggdit generate \"a lighthouse at dusk\" --model ernie-image-turbo
  ggdit generate \"a lighthouse at dusk\" --model ernie-image-turbo-Q4_K_M.gguf \\
      --text-encoder ministral-3-3b.safetensors --vae flux2-vae.safetensors
  ggdit probe ernie-image-turbo-Q4_K_M.gguf";

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  ggdit completions bash > ~/.local/share/bash-completion/completions/ggdit
  ggdit completions fish > ~/.config/fish/completions/ggdit.fish";

/// Images from GGUF diffusion transformers, on a GPU or the CPU.
#[derive(Parser)]
#[command(name = "ggdit", version, after_help = EXAMPLES, args_override_self = true)]
enum Command {
    /// Make images from prompts
    Generate(Box<generate::Args>),
    /// Keep a model warm behind a page, OpenAI's image API and AUTOMATIC1111's
    #[cfg(feature = "server")]
    Serve(Box<serve::Args>),
    /// Say what a file is, what it needs, whether it would load and how much memory it takes
    Probe(Box<probe::Args>),
    /// List a model file's metadata and tensors, or a picture's settings and the command that makes
    /// it again
    #[command(
        after_help = "Examples:\n  ggdit inspect ernie-image-turbo-Q4_K_M.gguf --json\n  ggdit inspect star.png"
    )]
    Inspect(inspect::Args),
    /// List the published models that can be installed by name
    #[command(after_help = "Example:\n  ggdit starters --json")]
    Starters(store::StartersArgs),
    /// Download a starter, with its text encoder, tokenizer and VAE
    Install(install::Args),
    /// List the installed models, and those in the model folders
    #[command(
        after_help = "Examples:\n  ggdit list --json\n  ggdit list --models-dir ComfyUI/models"
    )]
    List(store::ListArgs),
    /// Delete an installed model, except for files that others use
    #[command(after_help = "Example:\n  ggdit remove ernie-image-turbo:q8_0")]
    Remove(store::RemoveArgs),
    /// Turn a transformer into a smaller GGUF
    Quantize(quantize::Args),
    /// List the devices, check each GPU's kernels, and say which can be used
    Doctor(doctor::Args),
    /// Time this machine on ERNIE-Image's kernels and a whole step, with no download
    Bench(Box<bench::Args>),
    /// Print a shell's completion script
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    // With no desktop, as in a container, Mesa's layer that orders the Vulkan devices prints errors about that.
    #[cfg(target_os = "linux")]
    if env::var_os("XDG_RUNTIME_DIR").is_none() {
        #[expect(unsafe_code)]
        // SAFETY: no other thread has been started.
        unsafe {
            env::set_var("NODEVICE_SELECT", "1");
        }
    }
    ExitCode::from(run_words(env::args_os().collect()))
}

/// Runs a command line, whose first word is the program's name, and returns the exit code.
pub fn run_words(words: Vec<OsString>) -> u8 {
    let command = parse(words);
    let makes_images = matches!(command, Ok(Command::Generate(_)));
    interrupt::stop_on_signal();
    let outcome = command.and_then(run);
    interrupt::wait_if_stopping();
    match outcome {
        Ok(()) => 0,
        // A reader that has seen enough is no fault, but a batch is left unfinished.
        Err(error) if error.is::<terminal::ClosedPipe>() => {
            if makes_images {
                CUT_OFF
            } else {
                0
            }
        }
        Err(error) => {
            terminal::error(&error);
            1
        }
    }
}

/// With `generate --from`, the picture's own flags come before those that were typed.
fn parse(mut words: Vec<OsString>) -> Result<Command> {
    let matches = Command::command().get_matches_from(&words);
    let generating = matches.subcommand_matches("generate");
    let from = generating.and_then(|given| given.get_one::<PathBuf>("from"));
    let (Some(given), Some(path)) = (generating, from) else {
        return Ok(Command::from_arg_matches(&matches)?);
    };
    let settings = recorded::settings(path)?;
    // After `ggdit generate`.
    words.splice(2..2, recorded::words_beside(&settings, given));
    let mut command = Command::parse_from(words);
    if let Command::Generate(args) = &mut command {
        args.prompt.get_or_insert(settings.prompt);
    }
    Ok(command)
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Generate(args) => generate::run(&args),
        #[cfg(feature = "server")]
        Command::Serve(args) => serve::run(&args),
        Command::Probe(args) => probe::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Starters(args) => store::starters(&args),
        Command::Install(args) => install::run(&args),
        Command::List(args) => store::list(&args),
        Command::Remove(args) => store::remove(&args),
        Command::Quantize(args) => quantize::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "ggdit", &mut script);
            terminal::print(String::from_utf8_lossy(&script).trim_end())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_parse() {
        let top = Command::command();
        for command in top.get_subcommands().chain([&top]) {
            let help = command
                .get_after_help()
                .map(ToString::to_string)
                .unwrap_or_default()
                .replace("\\\n", "");
            assert!(help.contains("\n  ggdit "), "{command} has no example");
            for example in help.lines().filter(|line| line.starts_with("  ggdit ")) {
                let command_line = example.split(" > ").next().unwrap();
                // A folder of models must exist.
                let command_line = command_line.replace("ComfyUI/models", ".");
                let mut words = Vec::new();
                for (index, part) in command_line.split('"').enumerate() {
                    let is_quoted = index % 2 == 1;
                    if is_quoted {
                        words.push(part);
                    } else {
                        words.extend(part.split_whitespace());
                    }
                }
                assert!(Command::try_parse_from(words).is_ok(), "{example}");
            }
        }
    }
}
