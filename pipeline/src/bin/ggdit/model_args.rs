//! The flags that choose a model's files and the device.

use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use clap::builder::{
    PathBufValueParser, PossibleValuesParser, RangedU64ValueParser, TypedValueParser,
};
use ggdit::{Device, ModelFiles, ModelFolders, Options, Precision};

#[derive(clap::Args)]
pub struct FolderArgs {
    /// A ComfyUI `models/` tree or any folder of models, whose files can then be given by name;
    /// repeat it for several [also: GGDIT_MODELS]
    #[arg(long, value_name = "FOLDER", value_parser = PathBufValueParser::new().try_map(existing))]
    models_dir: Vec<PathBuf>,
}

impl FolderArgs {
    pub fn folders(&self) -> ModelFolders {
        let mut folders = ModelFolders::default();
        for root in &self.models_dir {
            folders.add(root);
        }
        folders.add_from_env();
        folders
    }
}

fn existing(path: PathBuf) -> std::io::Result<PathBuf> {
    path.metadata().map(|_| path)
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ComponentArgs {
    /// A text encoder's file or folder; repeat it for a second encoder or an mmproj
    #[arg(long, value_name = "PATH")]
    text_encoder: Vec<PathBuf>,
    /// A tokenizer's file or folder [default: inside or beside the encoder]
    #[arg(long, value_name = "PATH")]
    tokenizer: Vec<PathBuf>,
    /// The VAE's file or folder
    #[arg(long, value_name = "PATH")]
    vae: Option<PathBuf>,
    /// A tiny autoencoder that decodes --preview [default: one in the model folders, or the VAE]
    #[arg(long, value_name = "PATH")]
    preview_vae: Option<PathBuf>,
    /// The second transformer of a model that has one for the unconditional pass
    #[arg(long, value_name = "PATH")]
    unconditional_model: Option<PathBuf>,
    /// The second transformer of a model that has one for the last steps, as Wan 2.2 A14B does
    #[arg(long, value_name = "PATH")]
    low_noise_model: Option<PathBuf>,
    /// A ControlNet for Z-Image: Fun Union or Tile
    #[arg(long, value_name = "PATH")]
    controlnet: Option<PathBuf>,
    /// Such as turbo or base [default: from the model's metadata, name or folder]
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// Warn of tensors that the model has no use for, instead of refusing the file
    #[arg(long)]
    ignore_unknown_tensors: bool,
    #[command(flatten)]
    folders: FolderArgs,
}

impl ComponentArgs {
    pub fn files(&self, model: &Path) -> ModelFiles {
        let mut files = ModelFiles::named(model);
        files.text_encoders.clone_from(&self.text_encoder);
        files.tokenizers.clone_from(&self.tokenizer);
        files.vae.clone_from(&self.vae);
        files.preview_vae.clone_from(&self.preview_vae);
        files
            .unconditional_model
            .clone_from(&self.unconditional_model);
        files.low_noise_model.clone_from(&self.low_noise_model);
        files.controlnet.clone_from(&self.controlnet);
        files.variant = self.variant.clone().or(files.variant);
        files.ignore_unknown_tensors = self.ignore_unknown_tensors;
        files.folders = self.folders.folders();
        files
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// auto, cpu, cuda[:N] (NVIDIA) or wgpu[:N] (any GPU)
    #[arg(long, default_value = "auto")]
    device: Device,
    /// `fast` multiplies the transformer's blocks in 8-bit integers, which changes the picture a
    /// little [default: fast for an INT8 ConvRot file, else exact]
    #[arg(long, value_parser = precision())]
    precision: Option<Precision>,
    /// Use no more of the device's memory than this, such as 6GB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_memory: Option<u64>,
    /// The CPU's threads [default: one a core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    threads: Option<usize>,
}

impl DeviceArgs {
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.device = self.device;
        options.precision = self.precision;
        options.max_memory = self.max_memory;
        options.threads = self.threads;
        options
    }
}

fn precision() -> impl TypedValueParser<Value = Precision> {
    let parse = |name: String| {
        if name == "fast" {
            Precision::Fast
        } else {
            Precision::Exact
        }
    };
    PossibleValuesParser::new(["exact", "fast"]).map(parse)
}

fn size(text: &str) -> Result<u64, &'static str> {
    const HINT: &str = "give a size with its unit, such as 6GB, 2.5GB, 800MB or 8GiB";
    match text.parse::<ByteSize>() {
        // A small bare number was surely not meant as bytes.
        Ok(size) if size.0 >= 1000 => Ok(size.0),
        _ => Err(HINT),
    }
}
