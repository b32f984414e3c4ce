//! `--size`, `--width` and `--height`, of which the last to be given wins.

use clap::{ArgMatches, Args, Command, FromArgMatches};

pub struct SizeArgs {
    pub width: Option<usize>,
    pub height: Option<usize>,
}

#[derive(Args)]
struct Given {
    /// In pixels, such as 1920x1080 [default: 1024x1024, or a video model's own]
    #[arg(long, value_name = "WxH", value_parser = size)]
    size: Option<[usize; 2]>,
    /// The width alone
    #[arg(long, value_name = "W")]
    width: Option<usize>,
    /// The height alone
    #[arg(long, value_name = "H")]
    height: Option<usize>,
}

fn size(text: &str) -> Result<[usize; 2], &'static str> {
    let problem = "give a width and a height, such as 1920x1080";
    ggdit::parse_size(text).map(Into::into).ok_or(problem)
}

impl FromArgMatches for SizeArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = Given::from_arg_matches(matches)?;
        let side = |id, alone: Option<usize>, axis: usize| match given.size {
            Some(size) if matches.index_of("size") > matches.index_of(id) => Some(size[axis]),
            _ => alone,
        };
        Ok(Self {
            width: side("width", given.width, 0),
            height: side("height", given.height, 1),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for SizeArgs {
    fn augment_args(command: Command) -> Command {
        Given::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Given::augment_args_for_update(command)
    }
}
