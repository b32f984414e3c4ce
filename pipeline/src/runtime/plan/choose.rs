//! From the stages' costs to the fastest plan that fits.

use dit_models::Grid;
use ggml_kernels::Backend;

use super::cost_model::{CostModel, Strategy};
use super::outline::{Plan, StagePlan};
use crate::media::Size;
use crate::request::limits::TILE_STEP;
use crate::runtime::shape::Shape;
use crate::{Error, Result, Stage};

/// Streamed shares are multiples of one over this. Coarse steps keep a model loaded when the next
/// prompt is longer.
const SHARE_STEPS: usize = 32;
/// A dry run has tables and latents on the host. With more tokens than this they cost more than a
/// refusal should, so smaller images are tried first.
const MANY_TOKENS: usize = 16_384;

/// Spare room goes first to the transformer, the dearest to load again, and last to the text
/// encoder, which a repeated prompt does not need. The VAE's encoder never stays: it is small, and
/// its results are kept.
const KEPT_FIRST: [Stage; 3] = [Stage::Denoise, Stage::Decode, Stage::Encode];

pub(crate) fn choose(
    costs: &CostModel<'_>,
    shape: &Shape,
    budget_bytes: Option<u64>,
) -> Result<Plan> {
    choose_beside(costs, shape, budget_bytes, &|_| 0)
}

/// [`choose`], when the budget must also hold what `overhead` gives for an image's shape.
pub(crate) fn choose_beside(
    costs: &CostModel<'_>,
    shape: &Shape,
    budget_bytes: Option<u64>,
    overhead: &dyn Fn(&Shape) -> u64,
) -> Result<Plan> {
    let limit = Limit {
        costs,
        bytes: budget_bytes.unwrap_or(u64::MAX),
        overhead,
    };
    if budget_bytes.is_some() {
        limit.refuse_far_too_large(shape)?;
    }
    let budget_bytes = budget_bytes.map(|bytes| bytes.saturating_sub(overhead(shape)));
    let budget = budget_bytes.unwrap_or(u64::MAX);
    let mut stages = Vec::new();
    for &stage in costs.stages(shape) {
        stages.push(Strategies::new(costs, stage, shape).fastest(budget)?);
    }
    let peak_bytes = stages.iter().map(|plan| plan.peak_bytes).max().unwrap_or(0);
    if peak_bytes > budget {
        return Err(limit.refusal(Need::Memory(peak_bytes + overhead(shape)), shape)?);
    }
    if let Some(plan) = stages.iter().find(|plan| !fits_buffers(costs, plan)) {
        return Err(limit.refusal(Need::Buffer(plan.largest_buffer), shape)?);
    }

    keep_others_beside(&mut stages, budget);
    let mut plan = Plan {
        planned_bytes: 0,
        budget_bytes,
        stages,
        first_pass: None,
    };
    plan.planned_bytes = plan.peak_from(Vec::new(), &[]);
    Ok(plan)
}

/// Gives each stage's spare room to the other stages' weights.
fn keep_others_beside(stages: &mut [StagePlan], budget: u64) {
    let alone = stages.to_vec();
    let planned = |&stage: &Stage| alone.iter().find(|plan| plan.stage == stage);
    for plan in stages {
        let mut spare = budget - plan.peak_bytes;
        for other in KEPT_FIRST.iter().filter_map(planned) {
            // After the last turn, the next image would need the first expert again.
            let is_spent = other.takes_turns && plan.stage == Stage::Decode;
            if other.stage != plan.stage && !is_spent && other.weight_bytes <= spare {
                spare -= other.weight_bytes;
                plan.beside.push(other.stage);
            }
        }
    }
}

fn largest_buffer(costs: &CostModel<'_>) -> u64 {
    costs.dry_run.largest_buffer().unwrap_or(u64::MAX)
}

/// Whether the device allows each buffer of `plan`.
fn fits_buffers(costs: &CostModel<'_>, plan: &StagePlan) -> bool {
    plan.largest_buffer <= largest_buffer(costs)
}

/// What an image needs too much of, in bytes.
enum Need {
    Memory(u64),
    Buffer(u64),
}

/// A budget, and what is said of an image that does not fit it.
struct Limit<'a> {
    costs: &'a CostModel<'a>,
    bytes: u64,
    overhead: &'a dyn Fn(&Shape) -> u64,
}

impl Limit<'_> {
    /// Refuses a large `shape` if even a fraction of it cannot be denoised. Its need is then
    /// extrapolated, since that grows in step with the tokens.
    fn refuse_far_too_large(&self, shape: &Shape) -> Result<()> {
        let tokens = |shape: &Shape| shape.canvas.grid.tokens() as f64;
        if shape.canvas.grid.tokens() <= MANY_TOKENS {
            return Ok(());
        }
        let mut smaller = self.shrunk(shape, 1);
        let mut smaller_bytes = self.least_bytes(Stage::Denoise, &smaller)?;
        for divisor in [8, 4, 2] {
            let part = self.shrunk(shape, longest_side(shape) / divisor);
            let part_bytes = self.least_bytes(Stage::Denoise, &part)?;
            if part_bytes > self.bytes {
                let more_tokens = (tokens(&part) - tokens(&smaller)).max(1.0);
                let bytes_a_token = part_bytes.saturating_sub(smaller_bytes) as f64 / more_tokens;
                let rest_bytes = bytes_a_token * (tokens(shape) - tokens(&part));
                return Err(self.refusal(Need::Memory(part_bytes + rest_bytes as u64), &part)?);
            }
            smaller = part;
            smaller_bytes = part_bytes;
        }
        Ok(())
    }

    /// The error, with the largest size of the proportions of `too_large` that would fit.
    fn refusal(&self, need: Need, too_large: &Shape) -> Result<Error> {
        let longest = longest_side(too_large);
        let fits = |by_tokens| {
            let shape = self.shrunk(too_large, longest - by_tokens);
            // The overhead is measured, and is never quite the same in the next run.
            let margin = (self.overhead)(&shape) / 32;
            for &stage in self.costs.stages(&shape) {
                let plan = self.most_frugal(stage, &shape)?;
                let bytes = plan.peak_bytes + (self.overhead)(&shape) + margin;
                if bytes > self.bytes || !fits_buffers(self.costs, &plan) {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        let by_tokens = first_where(1, longest - 1, fits)?;
        let size =
            by_tokens.map(|by_tokens| self.shrunk(too_large, longest - by_tokens).canvas.size);
        let (needed_bytes, budget_bytes) = match need {
            Need::Memory(bytes) => (bytes, self.bytes),
            Need::Buffer(bytes) => (bytes, largest_buffer(self.costs)),
        };
        Ok(Error::DoesNotFit {
            needed_bytes,
            budget_bytes,
            is_one_buffer: matches!(need, Need::Buffer(_)),
            fitting_size: size.map(|size| (size.width, size.height)),
            has_references: !too_large.canvas.references.is_empty(),
        })
    }

    /// The need of the most frugal way to run `stage`.
    fn least_bytes(&self, stage: Stage, shape: &Shape) -> Result<u64> {
        Ok(self.most_frugal(stage, shape)?.peak_bytes + (self.overhead)(shape))
    }

    fn most_frugal(&self, stage: Stage, shape: &Shape) -> Result<StagePlan> {
        let strategies = Strategies::new(self.costs, stage, shape);
        strategies.measure(strategies.last)
    }

    /// `shape` in about its proportions, with about `longest` tokens on its longest side.
    fn shrunk(&self, shape: &Shape, longest: usize) -> Shape {
        let grid = shape.canvas.grid;
        let space = &self.costs.space;
        let step = space.size_multiple / space.token_side();
        let side = |side: usize| (side * longest / longest_side(shape) / step).max(1) * step;
        let mut shrunk = shape.clone();
        shrunk.canvas.grid = Grid {
            height: side(grid.height),
            width: side(grid.width),
            ..grid
        };
        shrunk.canvas.size = space.image_size(shrunk.canvas.grid);
        shrunk
    }
}

/// In tokens.
fn longest_side(shape: &Shape) -> usize {
    shape.canvas.grid.height.max(shape.canvas.grid.width)
}

/// The ways to run a stage, numbered from the fastest, 0, to the most frugal, `last`.
struct Strategies<'a> {
    costs: &'a CostModel<'a>,
    stage: Stage,
    shape: &'a Shape,
    last: usize,
}

impl<'a> Strategies<'a> {
    fn new(costs: &'a CostModel<'a>, stage: Stage, shape: &'a Shape) -> Self {
        let tilings = |size: Size| {
            size.width
                .max(size.height)
                .div_ceil(TILE_STEP)
                .saturating_sub(2)
        };
        let last = match stage {
            Stage::EncodeImage => costs
                .vae_inputs(shape)
                .into_iter()
                .map(|tokens| tilings(costs.space.image_size(tokens)))
                .max()
                .unwrap_or(0),
            Stage::Decode => tilings(shape.canvas.size),
            Stage::Encode => SHARE_STEPS,
            Stage::Denoise => SHARE_STEPS + usize::from(costs.has_experts()),
        };
        Self {
            costs,
            stage,
            shape,
            last,
        }
    }

    /// The fastest one within `budget`, or else the most frugal one.
    fn fastest(&self, budget: u64) -> Result<StagePlan> {
        let first = self.first();
        let plain = self.measure(first)?;
        let is_within =
            |plan: &StagePlan| plan.peak_bytes <= budget && fits_buffers(self.costs, plan);
        if is_within(&plain) {
            return Ok(plain);
        }
        let fits = |number| Ok(is_within(&self.measure(number)?));
        self.measure(first_where(first + 1, self.last, fits)?.unwrap_or(self.last))
    }

    /// The fastest one whose tiles are no larger than were asked for.
    fn first(&self) -> usize {
        let asked = match self.stage {
            Stage::EncodeImage => self.shape.encode_tile,
            Stage::Decode => self.shape.decode_tile,
            Stage::Encode | Stage::Denoise => None,
        };
        asked.map_or(0, |side| (self.last + 2).saturating_sub(side / TILE_STEP))
    }

    fn measure(&self, number: usize) -> Result<StagePlan> {
        let mut strategy = Strategy::default();
        match self.stage {
            _ if number == 0 => {}
            Stage::EncodeImage | Stage::Decode => {
                strategy.tile = Some((self.last - number + 2) * TILE_STEP)
            }
            // Experts take turns before any of their blocks is streamed.
            Stage::Denoise if self.costs.has_experts() => {
                strategy.takes_turns = true;
                strategy.streamed_share = (number - 1) as f64 / SHARE_STEPS as f64;
            }
            Stage::Encode | Stage::Denoise => {
                strategy.streamed_share = number as f64 / SHARE_STEPS as f64
            }
        }
        self.costs.measure(self.stage, self.shape, strategy)
    }
}

/// Bisects `low..=high` for the first number that `holds`. Whatever it returns has been tried.
fn first_where(
    mut low: usize,
    high: usize,
    holds: impl Fn(usize) -> Result<bool>,
) -> Result<Option<usize>> {
    if low > high || !holds(high)? {
        return Ok(None);
    }
    let mut found = high;
    while low < found {
        let middle = low.midpoint(found);
        if holds(middle)? {
            found = middle
        } else {
            low = middle + 1
        }
    }
    Ok(Some(found))
}
