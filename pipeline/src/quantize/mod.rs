//! Turns a transformer in any readable format into a smaller GGUF.

mod choice;
mod convert;
mod mix;
mod output;
mod variant;

use std::io::BufWriter;
use std::ops::ControlFlow;
use std::path::Path;

use dit_models::checkpoint::{Part, UpstreamTensor};
use ggml_kernels::{AnyBackend, DryRun, Format};
use gguf_format::{Metadata, TensorType, Writer};
use serde::Serialize;

use crate::error::refuse;
use crate::families::Quantizing;
use crate::load::transformer::TransformerSource;
use crate::{Checkpoint, Error, Message, ModelFiles, Result};
use choice::{Choice, MainMatrices};
use convert::{Squares, convert};
pub use mix::Mix;

/// Mapped pages count as the process's memory until they are unmapped, so the input is mapped anew
/// this often.
const REMAP_BYTES: u64 = 256 << 20;

/// What [`quantize`] is to write. A [`Mix`] alone gives the defaults.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The formats of the main blocks' matrices.
    pub mix: Mix,
    /// Whether a GGUF that has the output's name is replaced. By default that is an error.
    pub replace: bool,
}

impl From<Mix> for Options {
    fn from(mix: Mix) -> Self {
        Self {
            mix,
            replace: false,
        }
    }
}

/// What [`quantize`] wrote.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The bytes of the input's tensors.
    pub input_bytes: u64,
    /// The size of the output file.
    pub output_bytes: u64,
    /// Tensors of one role and format, together.
    pub groups: Vec<Group>,
    /// What was odd about the input, or will be about the output.
    pub warnings: Vec<Message>,
}

/// Tensors that have one role, such as every block's `to_q`, and one format.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Group {
    /// The role.
    pub name: String,
    /// The format in the output, such as `Q4_K`.
    pub format: &'static str,
    /// The number of tensors.
    pub tensors: usize,
    /// Their size in the output.
    pub bytes: u64,
    /// The root mean square of the change, over that of the input's values.
    pub error: f64,
    #[serde(skip)]
    squares: Squares,
}

/// Writes the transformer `files.model` as the GGUF `output`, in the key layout of the model's
/// maker, and with its variant recorded.
///
/// The input must be one that would load. It is read a piece at a time, and converted on rayon's
/// threads; `progress` gets the values done and their total. The output appears
/// whole or not at all.
pub fn quantize(
    files: &ModelFiles,
    output: impl AsRef<Path>,
    options: impl Into<Options>,
    mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<Summary> {
    write(files, output.as_ref(), options.into(), &mut progress)
}

fn write(
    files: &ModelFiles,
    path: &Path,
    Options { mix, replace }: Options,
    progress: &mut dyn FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<Summary> {
    output::remove_abandoned_drafts(path);
    let open = || {
        files
            .open_model()
            .map(|file| file.part(Part::Transformer).unwrap_or(file))
    };
    let table = open()?;
    let transformer = TransformerSource::open(&table, files)?;
    let bound = transformer.bind(&AnyBackend::from(DryRun::shapes()))?;
    output::check(path, &table, replace)?;

    // Choose each tensor's format.
    let family = transformer.recipe.quantizing();
    let main = MainMatrices::new(&bound.linears[0].bindings, &family);
    let tensors = tensors_to_write(&table, &family)?;
    let choices: Vec<_> = tensors
        .iter()
        .map(|tensor| Choice::new(tensor, &main, mix))
        .collect();
    if choices
        .iter()
        .all(|choice| choice.copied || choice.format.block_len() == 1)
    {
        refuse!(
            Files,
            "{}: its matrices are already as small as {mix}, or smaller; start from a larger file",
            table.name()
        );
    }

    // Write the header.
    let failed = Error::writing(path);
    let gguf_failed = |error| match error {
        gguf_format::Error::Io(error) => failed(error),
        other => table.invalid(other).into(),
    };
    let mut draft = output::draft(path).map_err(&failed)?;
    let declared = choices.iter().map(|choice| {
        (
            &choice.tensor.name,
            choice.tensor.shape.clone(),
            tensor_type(choice.format),
        )
    });
    let variant = variant::to_record(&transformer.identity);
    let metadata = metadata(&table, family.architecture, variant, mix);
    let mut writer =
        Writer::new(BufWriter::new(draft.file()), &metadata, declared).map_err(gguf_failed)?;

    // Write the tensors.
    let total = choices
        .iter()
        .map(|choice| choice.tensor.elements() as u64)
        .sum();
    let mut done = 0;
    let mut remapped = tensors_to_write(&open()?, &family)?;
    let mut mapped_bytes = 0;
    let mut groups = Vec::new();
    for (index, choice) in choices.iter().enumerate() {
        if mapped_bytes > REMAP_BYTES {
            remapped = tensors_to_write(&open()?, &family)?;
            mapped_bytes = 0;
        }
        mapped_bytes += choice.tensor.size();
        let Some(tensor) = remapped
            .get(index)
            .filter(|it| it.name == choice.tensor.name)
        else {
            refuse!(Files, "{}: it changed while it was read", table.name());
        };
        let squares = convert(&table, tensor, choice, |bytes| {
            writer.write(bytes).map_err(gguf_failed)?;
            done += (bytes.len() / choice.format.block_bytes() * choice.format.block_len()) as u64;
            match progress(done, total) {
                ControlFlow::Continue(()) => Ok(()),
                ControlFlow::Break(()) => Err(Error::Cancelled),
            }
        })?;
        add_to_group(&mut groups, choice, squares);
    }
    drop(writer.finish().map_err(gguf_failed)?);
    draft.file().sync_data().map_err(&failed)?;
    table.check_unchanged()?;
    // A file may have been put there meanwhile.
    output::check_replacing(path, &table, replace)?;
    draft.persist().map_err(&failed)?;

    let written = Checkpoint::open(path)?;
    let mut warnings: Vec<_> = bound.warnings.iter().map(Message::new).collect();
    warnings.extend(variant::warning(&transformer.identity, &written)?);
    Ok(Summary {
        input_bytes: choices.iter().map(|choice| choice.tensor.size()).sum(),
        output_bytes: written.file_len(),
        groups,
        warnings,
    })
}

/// The tensors of `input` that have values, as the family's maker names and shapes them.
fn tensors_to_write(input: &Checkpoint, family: &Quantizing) -> Result<Vec<UpstreamTensor>> {
    let mut tensors = input.upstream_tensors(family.layout)?;
    tensors.retain(|tensor| {
        tensor.elements() > 0 && tensor.parts.iter().all(|part| part.format().is_some())
    });
    for tensor in &mut tensors {
        if family
            .flat_tables
            .iter()
            .any(|end| tensor.name.ends_with(end))
        {
            tensor.shape = vec![tensor.elements()];
        }
    }
    Ok(tensors)
}

/// `groups` stay in the order of their names.
fn add_to_group(groups: &mut Vec<Group>, choice: &Choice<'_>, squares: Squares) {
    let tensor_type = tensor_type(choice.format);
    let format = tensor_type.name();
    let found = groups.binary_search_by_key(&(&choice.group, format), |group| {
        (&group.name, group.format)
    });
    let group = match found {
        Ok(position) => &mut groups[position],
        Err(position) => {
            let empty = Group {
                name: choice.group.clone(),
                format,
                tensors: 0,
                bytes: 0,
                error: 0.0,
                squares: Squares::default(),
            };
            groups.insert_mut(position, empty)
        }
    };
    group.tensors += 1;
    group.bytes += tensor_type.size_of(&choice.tensor.shape).unwrap_or(0);
    group.squares.add(squares);
    group.error = group.squares.relative_error();
}

fn tensor_type(format: Format) -> TensorType {
    format
        .ggml_id()
        .and_then(TensorType::from_id)
        .expect("a choice is always one of ggml's formats")
}

fn metadata(input: &Checkpoint, architecture: &str, variant: Option<&str>, mix: Mix) -> Metadata {
    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", architecture);
    metadata.insert("general.quantization_version", 2u32);
    metadata.insert("general.file_type", mix.file_type());
    metadata.insert("ggdit.version", 1u32);
    if let Some(variant) = variant {
        metadata.insert(Checkpoint::VARIANT_KEY, variant);
    }
    if let Some(config) = input.config() {
        metadata.insert(Checkpoint::CONFIG_KEY, config.to_string());
    }
    metadata
}
