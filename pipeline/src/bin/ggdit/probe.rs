//! `ggdit probe`.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{OsStringValueParser, TypedValueParser};
use ggdit::store::{Store, catalogue_from_env, discover};
use ggdit::{
    Estimate, Identity, Lora, ModelFiles, ModelFolders, Picture, Report, Request, byte_size,
};
use gguf_format::printable;
use serde_json::json;

use crate::model_args::{ComponentArgs, DeviceArgs};
use crate::table::Align::{Left, Right};
use crate::table::table;
use crate::{hints, install, survey, terminal};

const EXAMPLES: &str = "\
No device is opened. The plan is for the GPU if there is one; --device cuda or wgpu plans for one on any machine.

Examples:
  ggdit probe ernie-image-turbo-Q4_K_M.gguf
  ggdit probe ComfyUI/models
  ggdit probe hf://unsloth/ERNIE-Image-Turbo-GGUF/ernie-image-turbo-Q8_0.gguf
  ggdit probe ernie-image-turbo-Q4_K_M.gguf --lora ink.safetensors
  ggdit probe ERNIE-Image-Turbo/ --width 2048 --height 2048 --max-memory 8GB";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF or safetensors file, its name in the model folders, a model's folder, a folder of
    /// models, a URL, hf://owner/repository/file, a starter, or `demo`
    file: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The width to plan for [default: 1024, or a video model's own]
    #[arg(long, value_name = "W")]
    width: Option<usize>,
    /// The height to plan for [default: 1024, or a video model's own]
    #[arg(long, value_name = "H")]
    height: Option<usize>,
    /// A video model's frames to plan for [default: the variant's]
    #[arg(long, value_name = "N")]
    frames: Option<usize>,
    /// The CFG scale to plan for [default: the variant's]
    #[arg(long, value_name = "X")]
    cfg: Option<f32>,
    /// A video's first frame to plan with
    #[arg(long, value_name = "PATH")]
    first_frame: Option<PathBuf>,
    /// A reference to plan with; repeat it for several
    #[arg(long, value_name = "PATH")]
    reference: Vec<PathBuf>,
    /// The reference size to plan for [default: the model's]
    #[arg(long, value_name = "N")]
    reference_size: Option<usize>,
    /// A LoRA to check against the model and to plan with, as `generate` takes it; repeat it for
    /// several
    #[arg(long, value_name = "PATH[:SCALE][:TARGET]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(Lora::parse))]
    lora: Vec<Lora>,
    #[command(flatten)]
    components: ComponentArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(folders) = ModelFolders::of_many(&args.file) {
        return list(&folders, args.json);
    }
    let mut files = args.components.files(&args.file);
    let file = ggdit::store::open_header(&mut files, &install::hub())?;
    let mut request = Request::default();
    request.width = args.width;
    request.height = args.height;
    request.frames = args.frames;
    request.cfg = args.cfg;
    request.first_frame = args.first_frame.as_ref().map(Picture::open).transpose()?;
    for path in &args.reference {
        request.references.push(Picture::open(path)?);
    }
    request.reference_size = args.reference_size;
    request.loras.clone_from(&args.lora);
    if !args.lora.is_empty() {
        files = with_found_files(files, args.cfg)?;
    }

    let mut options = args.device.options();
    options.limits_process = true;
    let mut report = ggdit::probe(&file, &files, &request, &options)?;
    report.problem = report.problem.as_ref().map(hints::spelt_out);
    if args.json {
        terminal::print_json(&report)
    } else {
        terminal::print(&as_text(&report))
    }
}

/// `files` with the others that `generate` would find, if it would find them all. A LoRA may change
/// those too.
fn with_found_files(files: ModelFiles, cfg: Option<f32>) -> Result<ModelFiles> {
    let mut completed = files.clone();
    let store = Store::from_env().ok();
    let found = discover(&mut completed, store.as_ref(), &catalogue_from_env()?, cfg);
    Ok(if found.is_ok() { completed } else { files })
}

fn list(folders: &ModelFolders, as_json: bool) -> Result<()> {
    let files = survey::read(folders);
    if as_json {
        let files: Vec<_> = files.iter().map(survey::as_json).collect();
        return terminal::print_json(&json!({ "kind": "folder", "files": files }));
    }
    let rows: Vec<_> = files.iter().map(survey::as_row).collect();
    terminal::print(&table([Left, Right, Left], &rows))
}

/// Named lines of text.
struct Rows(Vec<String>);

impl Rows {
    fn add(&mut self, name: &str, value: impl std::fmt::Display) {
        self.0.push(format!("  {name:<9} {value}"));
    }
}

fn as_text(report: &Report) -> String {
    let identity = &report.identity;
    let mut rows = Rows(vec![format!("{}: {identity}", printable(&identity.file))]);
    add_identity(&mut rows, identity);
    if let Some(loads) = report.loads {
        rows.add("loads", if loads { "yes" } else { "no" });
    }
    if let Some(problem) = &report.problem {
        rows.add("problem", problem);
    }
    for warning in &report.warnings {
        rows.add("warning", warning);
    }
    if let Some(estimate) = &report.memory {
        add_memory(&mut rows, estimate);
    }
    rows.0.join("\n")
}

fn add_identity(rows: &mut Rows, identity: &Identity) {
    rows.add("format", identity.format);
    if let Some(label) = &identity.label {
        rows.add("label", label);
    }
    if let Some(title) = &identity.title {
        rows.add("name", title);
    }
    let mut types = Vec::new();
    for share in &identity.types {
        let size = byte_size(share.bytes);
        types.push(format!("{} {} ({size})", share.tensors, share.name));
    }
    rows.add("tensors", types.join(", "));
    if let Some(variant) = &identity.variant {
        let guess = if variant.guessed { "a guess: " } else { "" };
        rows.add(
            "variant",
            format!("{} ({guess}{})", variant.name, variant.reason),
        );
        if let Some(rival) = variant.rival {
            rows.add("", hints::rival(variant.name, rival));
        }
        let defaults = variant.defaults;
        rows.add(
            "defaults",
            format!("{} steps, CFG {}", defaults.steps, defaults.cfg),
        );
    }
    if let Some(role) = identity.role {
        rows.add("part", role);
    }
    for need in &identity.needs {
        rows.add("needs", need);
    }
}

fn add_memory(rows: &mut Rows, estimate: &Estimate) {
    let Estimate { device, plan, .. } = estimate;
    let mut size = format!("{}x{}", estimate.width, estimate.height);
    if let Some(frames @ 2..) = estimate.frames {
        size += &format!(", {frames} frames,");
    }
    rows.add("memory", format!("{size} on {device} takes {plan}"));
    for stage in &plan.stages {
        let peak = byte_size(stage.peak_bytes);
        let weights = byte_size(stage.weight_bytes);
        rows.add(
            "",
            format!("{}: {peak}, of which {weights} is weights", stage.stage),
        );
    }
}
