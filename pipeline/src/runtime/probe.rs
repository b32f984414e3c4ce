//! What a file is, whether it would load and how much memory it would take, from its header alone.

use dit_models::checkpoint::Checkpoint;
use ggml_kernels::{AnyBackend, Cancel, DryRun};
use model_probe::{Identity, Kind, Need};
use serde::Serialize;

use super::device::first_api;
use super::gpus::Api;
use super::options::{Device, Options};
use super::overhead::{self, ProcessLimit};
use super::plan::{self, CostModel, Plan};
use super::shape::Shape;
use super::stages::encode::Embedding;
use crate::error::refuse;
use crate::families::BoundTransformer;
use crate::families::text::{EncoderInput, TextEncoding};
use crate::load::extent::Extent;
use crate::load::lora::Loras;
use crate::load::sources::Components;
use crate::load::transformer::TransformerSource;
use crate::load::{Model, examine};
use crate::{Error, Message, ModelFiles, Request, Result};

/// The findings of [`probe`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// What the file is, what it needs and its defaults.
    #[serde(flatten)]
    pub identity: Identity,
    /// Whether it would load, key for key and shape for shape. `None` if it is of a kind that is
    /// not checked alone.
    pub loads: Option<bool>,
    /// Why it would not load, or why no plan fits.
    pub problem: Option<Message>,
    /// What is odd about the file, though not enough to refuse it.
    pub warnings: Vec<String>,
    /// A transformer's quantized tensors that no matmul uses packed. They are decoded when it
    /// loads, or never read.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub quantized_non_matrices: Vec<String>,
    /// A transformer's memory.
    pub memory: Option<Estimate>,
}

/// The plan for an image with a prompt of ordinary length.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// `cpu`, `cuda` or `wgpu`.
    pub device: &'static str,
    /// In pixels.
    pub width: usize,
    /// In pixels.
    pub height: usize,
    /// `None` if the model makes only stills.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frames: Option<usize>,
    /// It has the transformer's stage alone, unless the text encoders and the VAE are known too.
    #[serde(flatten)]
    pub plan: Plan,
}

/// Examines `file`, which is [`ModelFiles::open_model`] or the header of a remote file. No device
/// is opened.
///
/// The LoRAs of `request` are checked as for an image. The plan is for them, and for its size and
/// CFG, on the device of `options` and within its `max_memory`. A named GPU need not be there.
///
/// # Errors
/// If the file is no known model, or the other arguments are wrong. A model that would not load is
/// no error.
pub fn probe(
    file: &Checkpoint,
    files: &ModelFiles,
    request: &Request,
    options: &Options,
) -> Result<Report> {
    let identity = model_probe::identify(file)?;
    let mut report = Report {
        identity,
        loads: None,
        problem: None,
        warnings: file.warnings().to_vec(),
        quantized_non_matrices: Vec::new(),
        memory: None,
    };
    if report.identity.kind != Kind::Transformer {
        if !request.loras.is_empty() {
            let Report { identity, .. } = &report;
            refuse!(
                Lora,
                "{}: this is {identity}, and a LoRA is checked against a model",
                identity.file
            );
        }
        if let Some(outcome) = examine::component(file, &report.identity) {
            report.record(outcome);
        }
        return Ok(report);
    }

    let transformer = TransformerSource::open(file, files)?;
    report.identity = transformer.identity.clone();
    let bound = match transformer.bind(&AnyBackend::from(DryRun::shapes())) {
        Ok(bound) => bound,
        Err(error) => {
            report.record(Err(error));
            return Ok(report);
        }
    };
    report.record(Ok(bound.warnings.clone()));
    report.quantized_non_matrices =
        examine::quantized_non_matrices(&transformer.files.transformer, &bound);

    let components = match Components::open(file, files, &transformer) {
        Err(Error::Missing { .. }) => None,
        components => Some(components?),
    };
    let encoders = components.as_ref().map_or(&[][..], |found| &found.encoders);
    let located = files.locate_loras(&request.loras);
    let loras = match located.and_then(|own| Loras::default().next(&own, &transformer, encoders)) {
        Ok(loras) => loras,
        Err(error) => {
            report.record(Err(error));
            return Ok(report);
        }
    };
    report.warnings.extend(loras.warnings());

    let estimate = match components {
        None => estimate_alone(&transformer, &bound, request, loras, options),
        Some(components) => {
            let model = Model::verify(files, transformer, components, options.precision)?;
            estimate_whole(&model, request, loras, options)
        }
    };
    match estimate {
        Err(error @ Error::DoesNotFit { .. }) => report.problem = Some(error.message()),
        estimate => report.memory = Some(estimate?),
    }
    Ok(report)
}

impl Report {
    fn record(&mut self, warnings: Result<Vec<String>>) {
        self.loads = Some(warnings.is_ok());
        match warnings {
            Ok(warnings) => self.warnings = warnings,
            Err(error) => self.problem = Some(error.message()),
        }
    }
}

fn estimate_whole(
    model: &Model,
    request: &Request,
    loras: Loras,
    options: &Options,
) -> Result<Estimate> {
    let extent = Extent::new(request, &model.transformer, &model.space)?;
    let shape = ordinary_shape(&model.transformer, &extent, request, loras);
    let (device, dry_run) = dry_run_of(options.device)?;
    let costs = CostModel::new(model, dry_run, &shape, &Cancel::new())?;
    let plan = choose_plan(&costs, &shape, device, options)?;
    Ok(Estimate::new(device, &extent, plan))
}

/// The transformer's stage, with what its needs say of the files that are not there.
fn estimate_alone(
    transformer: &TransformerSource,
    bound: &BoundTransformer<AnyBackend>,
    request: &Request,
    loras: Loras,
    options: &Options,
) -> Result<Estimate> {
    let mut encodings = transformer.recipe.text_encodings().into_iter();
    let mut strides = None;
    let mut pooled_width = None;
    for need in &transformer.identity.needs {
        match *need {
            Need::TextEncoder { width, .. } => {
                if encodings.next() == Some(TextEncoding::ClipPooled) {
                    pooled_width = width;
                }
            }
            Need::Vae(vae) => strides = Some(vae.published_strides()),
            Need::VisionTower { .. } | Need::Transformer(_) => {}
        }
    }
    let space = transformer.latent_space(bound, strides.expect("every family needs a VAE"));
    let extent = Extent::new(request, transformer, &space)?;
    let shape = ordinary_shape(transformer, &extent, request, loras);

    let tokens = transformer
        .recipe
        .ordinary_lengths()
        .into_iter()
        .max()
        .unwrap_or(1);
    let mut embedding = Embedding::zeros(tokens, bound.model.text_width(), pooled_width);
    embedding.picture_places = shape.prompts[0].kept_picture_places();
    let (device, dry_run) = dry_run_of(options.device)?;
    let costs = CostModel {
        transformer,
        space,
        precision: transformer.precision(options.precision),
        model: None,
        dry_run,
        cancel: Cancel::new(),
        embeddings: vec![embedding.into(); shape.prompts.len()],
    };
    let plan = choose_plan(&costs, &shape, device, options)?;
    Ok(Estimate::new(device, &extent, plan))
}

/// Under [a limit on the process](Options::limits_process), this one stands in for that of the run.
fn choose_plan(
    costs: &CostModel<'_>,
    shape: &Shape,
    device: &str,
    options: &Options,
) -> Result<Plan> {
    let limits_process = options.limits_process && device == "cpu";
    let Some(limit) = options.max_memory.filter(|_| limits_process) else {
        return plan::choose(costs, shape, options.max_memory);
    };
    let fixed_bytes = ProcessLimit::new(limit).fixed_bytes();
    let overhead = |shape: &Shape| fixed_bytes + overhead::image_bytes(shape, &costs.space);
    plan::choose_beside(costs, shape, Some(limit), &overhead)
}

fn ordinary_shape(
    transformer: &TransformerSource,
    extent: &Extent,
    request: &Request,
    loras: Loras,
) -> Shape {
    let recipe = &transformer.recipe;
    let is_guided = request.cfg_scale().unwrap_or(transformer.info.cfg) != 1.0;
    let prompts = if is_guided { 2 } else { 1 };
    let lengths = recipe.ordinary_lengths().into_iter();
    let mut prompt = EncoderInput {
        ids: lengths.map(|length| vec![0; length]).collect(),
        ..EncoderInput::default()
    };
    if transformer.identity.vision_tower().is_some() {
        prompt.picture_places = (1..=extent.canvas.references.len()).collect();
    }
    Shape {
        canvas: extent.canvas.clone(),
        prompts: vec![prompt; prompts],
        guidance: recipe.guidance(),
        loras,
        sampler: request.sampler.unwrap_or(recipe.sampler()),
        cache: None,
        encode_tile: request.encode_tile,
        decode_tile: request.decode_tile,
        previews: false,
    }
}

/// The name and the dry run of the backend that `device` would have.
fn dry_run_of(device: Device) -> Result<(&'static str, DryRun)> {
    let api = match device {
        Device::Auto => first_api(),
        _ => Api::of(device).map(|(api, _)| api),
    };
    Ok(match api {
        Some(api) => (api.name(), api.dry_run()?),
        None => ("cpu", DryRun::cpu()),
    })
}

impl Estimate {
    fn new(device: &'static str, extent: &Extent, plan: Plan) -> Self {
        let size = extent.framing.output;
        Self {
            device,
            width: size.width,
            height: size.height,
            frames: extent.frames,
            plan,
        }
    }
}
