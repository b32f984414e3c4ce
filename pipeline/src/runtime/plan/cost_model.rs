//! What a stage costs, found by running it on the dry-run backend.

use std::ops::ControlFlow;
use std::sync::Arc;

use dit_models::Grid;
use dit_models::text_encoders::Patches;
use ggml_kernels::{AnyBackend, Backend, Cancel, DryRun, Tensor};

use super::outline::StagePlan;
use crate::families::pictures::Encoding;
use crate::load::Model;
use crate::load::adapted::AdaptedEncoders;
use crate::load::experts::{Experts, Placement};
use crate::load::text_encoders::TextEncoders;
use crate::load::transformer::TransformerSource;
use crate::request::Observer;
use crate::runtime::shape::Shape;
use crate::runtime::stages::condition::{PreparedImage, Start};
use crate::runtime::stages::denoise::Denoising;
use crate::runtime::stages::encode::Embedding;
use crate::runtime::stages::preview::Previewer;
use crate::runtime::stages::tiles::Tiling;
use crate::runtime::stages::{decode, encode_image, encode_references};
use crate::sampling::latent::LatentSpace;
use crate::sampling::noise::Noise;
use crate::sampling::schedule::Schedule;
use crate::{Precision, Result, Stage};

/// A preview comes a step late, and its scratch is still there during the step after that.
const STEPS_TO_PEAK_WITH_PREVIEWS: usize = 3;
/// One tile's scratch is still there during the next.
const TILES_TO_PEAK: usize = 2;

/// Runs a model's stages without data.
pub(crate) struct CostModel<'a> {
    pub transformer: &'a TransformerSource,
    pub space: LatentSpace,
    pub precision: Precision,
    /// `None` if only the transformer is known.
    pub model: Option<&'a Model>,
    /// The device's dry run. Each measurement takes a fresh ledger from it.
    pub dry_run: DryRun,
    pub cancel: Cancel,
    /// Zeros, in the shapes that the job's prompts give.
    pub embeddings: Vec<Arc<Embedding>>,
}

/// How a stage saves memory.
#[derive(Clone, Copy, Default)]
pub(super) struct Strategy {
    pub streamed_share: f64,
    pub takes_turns: bool,
    /// In pixels.
    pub tile: Option<usize>,
}

impl<'a> CostModel<'a> {
    pub fn new(model: &'a Model, dry_run: DryRun, shape: &Shape, cancel: &Cancel) -> Result<Self> {
        let backend = AnyBackend::from(dry_run.dry_run());
        let encoders = TextEncoders::bind(&model.encoders, &backend)?;
        Ok(Self {
            transformer: &model.transformer,
            space: model.space,
            precision: model.precision,
            model: Some(model),
            dry_run,
            cancel: cancel.clone(),
            embeddings: encode_zeros(&backend, model, &encoders, shape, 0.0)?,
        })
    }

    /// The stages that can be measured.
    pub(super) fn stages(&self, shape: &Shape) -> &'static [Stage] {
        if self.model.is_none() {
            &[Stage::Denoise]
        } else if self.vae_inputs(shape).is_empty() {
            &[Stage::Encode, Stage::Denoise, Stage::Decode]
        } else {
            &[
                Stage::Encode,
                Stage::EncodeImage,
                Stage::Denoise,
                Stage::Decode,
            ]
        }
    }

    pub(super) fn has_experts(&self) -> bool {
        self.transformer.turns() > 1
    }

    /// The cost of `stage`, which is one of [`Self::stages`], alone on the device.
    pub(super) fn measure(
        &self,
        stage: Stage,
        shape: &Shape,
        strategy: Strategy,
    ) -> Result<StagePlan> {
        let Strategy {
            streamed_share,
            takes_turns,
            tile,
        } = strategy;
        let ledger = self.dry_run.dry_run();
        let backend = &AnyBackend::from(ledger.with_cancel(self.cancel.clone()));
        let model = || self.model.expect("only a whole model has these stages");
        let mut decoded_bytes = 0;
        let weight_bytes = match stage {
            Stage::Encode => encode(backend, model(), shape, streamed_share)?,
            Stage::EncodeImage => self.encode_images(backend, model(), shape, tile)?,
            Stage::Denoise => self.denoise(backend, shape, strategy, &mut decoded_bytes)?,
            Stage::Decode => self.decode(backend, model(), shape, tile)?,
        };
        Ok(StagePlan {
            stage,
            weight_bytes,
            peak_bytes: backend.memory().peak,
            largest_buffer: backend.memory().largest,
            decoded_bytes,
            streamed_share,
            takes_turns,
            tile,
            operations: ledger.flops() as f64 * self.real_share(stage, shape, tile),
            beside: Vec::new(),
        })
    }

    /// The work of a step, or of a whole decoding, for each unit of work that was measured.
    fn real_share(&self, stage: Stage, shape: &Shape, tile: Option<usize>) -> f64 {
        match (stage, tile) {
            (Stage::Denoise, _) => {
                1.0 / (self.transformer.turns() * self.steps_to_peak(shape)) as f64
            }
            (Stage::Decode, Some(side)) => {
                let whole = self.space.pixel_grid(shape.canvas.grid);
                let tiles = Tiling::new(whole, side / self.space.strides.spatial).count();
                tiles as f64 / TILES_TO_PEAK as f64
            }
            _ => 1.0,
        }
    }

    /// The scratch of one step is still there during the next. Each turn takes this many.
    fn steps_to_peak(&self, shape: &Shape) -> usize {
        let steps = shape.sampler.steps_to_peak();
        match self.model {
            Some(_) if shape.previews => steps.max(STEPS_TO_PEAK_WITH_PREVIEWS),
            _ => steps,
        }
    }

    // Each of these runs one stage, and returns the bytes of its weights.

    fn encode_images(
        &self,
        backend: &AnyBackend,
        model: &Model,
        shape: &Shape,
        tile: Option<usize>,
    ) -> Result<u64> {
        let inputs = self.vae_inputs(shape);
        let vae = match inputs.iter().any(|tokens| tokens.frames > 1) {
            true => model.vae.video_encoder(backend)?.model,
            false => model.vae.encoder(backend)?.model,
        };
        let weight_bytes = settled(backend)?;
        for tokens in inputs {
            for grid in self.first_tiles(tokens, tile) {
                let area = grid.height * grid.width * self.space.strides.spatial.pow(2);
                let first_frame = vec![0.0; area * vae.pixel_channels()];
                encode_image::on_device(backend, &*vae, &first_frame, grid, |frame| {
                    download(backend, frame)
                })?;
            }
            backend.trim()?;
        }
        Ok(weight_bytes)
    }

    fn denoise(
        &self,
        backend: &AnyBackend,
        shape: &Shape,
        strategy: Strategy,
        decoded_bytes: &mut u64,
    ) -> Result<u64> {
        let placement = Placement {
            without_references: self.transformer.can_leave_out_references(&shape.canvas),
            precision: self.precision,
            streamed_share: strategy.streamed_share,
            takes_turns: strategy.takes_turns,
        };
        // Experts may differ in their types and their LoRAs. The first is weighed last, and stays.
        let turns = self.transformer.turns();
        let loras = &shape.loras;
        let mut experts = Experts::bind(self.transformer, placement, turns - 1, loras, backend)?;
        let mut weight_bytes = 0;
        for turn in (0..turns).rev() {
            experts.take_turn(turn, loras, backend)?;
            weight_bytes = weight_bytes.max(settled(backend)?);
        }

        let steps = self.steps_to_peak(shape);
        let steps_of = |turn| turn * steps..(turn + 1) * steps;
        let mut previewer = None;
        if let Some(model) = self.model.filter(|_| shape.previews) {
            previewer = Some(Previewer::new(backend, model, &shape.canvas)?);
        }

        let recipe = &*self.transformer.recipe;
        let inputs = recipe.image_inputs(&shape.canvas).into_iter();
        let images: Vec<_> = inputs.map(|input| (input, PreparedImage::Zeros)).collect();
        let start = Start::new(
            recipe,
            &self.space,
            &shape.canvas,
            &images,
            Noise::Zeros,
            1.0,
            &self.cancel,
        )?;
        let denoising = Denoising {
            backend,
            turns: (0..turns).map(steps_of).collect(),
            shape,
            space: &self.space,
            schedule: &Schedule::shifted(turns * steps, 1.0, 1.0),
            embeddings: &self.embeddings,
            control_scale: 1.0,
            previewer,
        };
        denoising.run(
            &mut experts,
            start,
            &mut Observer(&mut |_| ControlFlow::Continue(())),
        )?;
        *decoded_bytes = backend.memory().kept;
        Ok(weight_bytes)
    }

    fn decode(
        &self,
        backend: &AnyBackend,
        model: &Model,
        shape: &Shape,
        tile: Option<usize>,
    ) -> Result<u64> {
        let vae = model.vae.decoder(backend)?.model;
        let weight_bytes = settled(backend)?;
        for grid in self.first_tiles(shape.canvas.grid, tile) {
            let latent = vec![0.0; grid.tokens() * self.space.channels];
            decode::on_device(backend, &*vae, &latent, grid, |frame| {
                download(backend, frame)
            })?;
        }
        Ok(weight_bytes)
    }

    /// The extents, in tokens, of what goes through the VAE's encoder.
    pub(super) fn vae_inputs(&self, shape: &Shape) -> Vec<Grid> {
        let inputs = self
            .transformer
            .recipe
            .image_inputs(&shape.canvas)
            .into_iter();
        let encoded = inputs.filter(|input| input.encoding != Encoding::Mask);
        let mut grids: Vec<_> = encoded.map(|input| input.grid(&self.space)).collect();
        grids.dedup();
        grids
    }

    /// The latent pixels under `tokens`, whole or as the first tiles.
    fn first_tiles(&self, tokens: Grid, tile: Option<usize>) -> Vec<Grid> {
        let whole = self.space.pixel_grid(tokens);
        match tile {
            None => vec![whole],
            Some(side) => {
                vec![Tiling::new(whole, side / self.space.strides.spatial).tile(); TILES_TO_PEAK]
            }
        }
    }
}

fn encode(backend: &AnyBackend, model: &Model, shape: &Shape, streamed_share: f64) -> Result<u64> {
    let placing = backend.with_streaming(streamed_share);
    let mut encoders = AdaptedEncoders::bind(&model.encoders, &shape.loras, &placing)?;
    encoders.adapt(backend, &shape.loras)?;
    let weight_bytes = settled(backend)?;
    encode_zeros(backend, model, &encoders.model, shape, streamed_share)?;
    Ok(weight_bytes)
}

fn encode_zeros(
    backend: &AnyBackend,
    model: &Model,
    encoders: &TextEncoders<AnyBackend>,
    shape: &Shape,
    streamed_share: f64,
) -> Result<Vec<Arc<Embedding>>> {
    let mut pictures = Vec::new();
    if shape.shows_references() {
        let fits = shape.canvas.references.iter();
        let greys = fits.map(|fit| Patches::grey(fit.size.height, fit.size.width));
        pictures = encode_references::run(backend, model, streamed_share, greys)?;
    }
    let embed = |input| Embedding::new(backend, encoders, input, &pictures).map(Arc::new);
    shape.prompts.iter().map(embed).collect()
}

/// The device's side of a download, without making the host's zeros.
fn download(backend: &AnyBackend, tensor: Tensor<AnyBackend>) -> Result<()> {
    drop(backend.start_download(&tensor)?);
    Ok(())
}

/// What stays on the device after binding.
fn settled(backend: &AnyBackend) -> Result<u64> {
    backend.trim()?;
    Ok(backend.memory().in_use)
}
