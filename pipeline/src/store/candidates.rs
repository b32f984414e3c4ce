//! Which of several files that have the right shapes has the right weights.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use ggml_kernels::{AnyBackend, DryRun};
use model_probe::families::Likeness;
use model_probe::starters::Catalogue;
use model_probe::{Family, Identity, Kind, Need};

use crate::families;
use crate::load::transformer::TransformerSource;
use crate::{Checkpoint, Error, Hint, Message, ModelFolders, Result};

pub(super) struct Candidate {
    path: PathBuf,
    name: String,
    size: u64,
    identity: Identity,
    /// Whether it is in the model's own folder or tree.
    is_near: bool,
    /// To the weights that the model's family wants.
    likeness: Likeness,
}

impl Candidate {
    /// Every diffusers folder calls its weights the same.
    fn name_tells(&self) -> bool {
        !self.name.starts_with("diffusion_") && !self.name.starts_with("model")
    }

    /// Whether `other` has its size and its place in another tree.
    fn is_copied_as(&self, other: &Self) -> bool {
        let place = |file: &Self| {
            let folder = file.path.parent()?.file_name()?.to_ascii_lowercase();
            Some((folder, file.name.clone(), file.size))
        };
        self.name_tells() && place(self) == place(other)
    }
}

/// How sure it is that a file of the right shapes has the right weights.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// It is known to have other weights.
    Against,
    ShapesAlone,
    Hint,
    PublishedName,
    PublishedSize,
}

/// The best of `candidates` for a `need` of `model`. It fails if several are equally good.
pub(super) fn choose(
    need: Need,
    model: &TransformerSource,
    candidates: &[Candidate],
    catalogue: &Catalogue,
) -> Result<Option<PathBuf>> {
    let rate = |candidate: &Candidate| evidence(candidate, model, catalogue);
    let fitting = candidates.iter().filter(|candidate| {
        candidate.identity.meets(need) && candidate.identity.vae_form.is_none()
    });
    let best = fitting.clone().map(rate).max().unwrap_or(Evidence::Against);
    if best == Evidence::Against {
        return Ok(None);
    }
    let mut tied: Vec<_> = fitting
        .filter(|candidate| rate(candidate) == best)
        .collect();
    if tied.iter().any(|candidate| candidate.is_near) {
        tied.retain(|candidate| candidate.is_near);
    }
    if tied.iter().all(|other| tied[0].is_copied_as(other)) {
        tied.truncate(1);
    }
    // Published files of the model's own weights are all right, and the nearest will do.
    if tied.len() > 1 && best != Evidence::PublishedSize {
        let paths: Vec<_> = tied
            .iter()
            .map(|candidate| candidate.path.to_string_lossy())
            .collect();
        let cause = format!(
            "{} needs {need}, and these fit equally, though their weights may differ: {}",
            model.identity.file,
            paths.join(", ")
        );
        return Err(Error::Files(
            Message::new(cause).hint(Hint::Choose(need.slot())),
        ));
    }
    Ok(Some(tied[0].path.clone()))
}

fn evidence(candidate: &Candidate, model: &TransformerSource, catalogue: &Catalogue) -> Evidence {
    if candidate.identity.kind == Kind::Transformer {
        return kinship(candidate, model);
    }

    let published = catalogue
        .components()
        .iter()
        .filter(|file| !file.own_to.is_empty());
    let if_own = |own_to: &[Family], evidence| {
        if own_to.contains(&model.files.family) {
            evidence
        } else {
            Evidence::Against
        }
    };
    let by_size = published
        .clone()
        .filter(|file| file.size == Some(candidate.size))
        .map(|file| if_own(&file.own_to, Evidence::PublishedSize))
        .max();
    let name_tells = candidate.name_tells();
    let by_name = published
        .filter(|file| name_tells && file.file_name().eq_ignore_ascii_case(&candidate.name))
        .map(|file| if_own(&file.own_to, Evidence::PublishedName))
        .max();
    by_size.or(by_name).unwrap_or(match candidate.likeness {
        Likeness::Own => Evidence::Hint,
        Likeness::Unknown => Evidence::ShapesAlone,
        Likeness::Foreign => Evidence::Against,
    })
}

/// How sure it is that `candidate` is the second transformer of `model` itself. A tree may also have
/// those of fine-tunes.
fn kinship(candidate: &Candidate, model: &TransformerSource) -> Evidence {
    let own_path = Path::new(&model.identity.file);
    let without_role = |name: &str| {
        let words = [
            "unconditional",
            "conditional",
            "uncond",
            "cond",
            "high",
            "low",
        ];
        let name = words
            .iter()
            .fold(name.to_lowercase(), |name, word| name.replace(word, ""));
        name.replace(['-', '_'], "")
    };
    let own_name = own_path.file_name().unwrap_or_default().to_string_lossy();
    if without_role(&own_name) == without_role(&candidate.name) {
        return Evidence::PublishedName;
    }

    let folder = |path: &Path| {
        std::path::absolute(path)
            .ok()?
            .parent()?
            .canonicalize()
            .ok()
    };
    let is_beside = folder(&candidate.path) == folder(own_path);
    let mut above = candidate.path.iter().rev().skip(1).take(2);
    let is_in_its_folder = above.any(|name| name == "uncond" || name == "LowNoise");
    // The two transformers of one build have the same tensors in the same types.
    let is_of_one_build = candidate.identity.types == model.identity.types;
    match (is_beside || is_in_its_folder, is_of_one_build) {
        (true, true) => Evidence::Hint,
        (true, false) if loads_as_second(&candidate.path, model) => Evidence::ShapesAlone,
        _ => Evidence::Against,
    }
}

/// One folder may have the experts of several models, which take different inputs.
fn loads_as_second(path: &Path, model: &TransformerSource) -> bool {
    let mut files = model.files.clone();
    files.second = Checkpoint::open(path).ok();
    families::bind(&files, &AnyBackend::from(DryRun::shapes())).is_ok()
}

/// Whatever can be identified, once each, however many names or shards lead to it.
pub(super) fn probe_all(paths: Vec<PathBuf>, model: &Path, family: Family) -> Vec<Candidate> {
    let mut seen: HashSet<_> = model.canonicalize().into_iter().collect();
    let near = ModelFolders::default().around(model).entries(Kind::ALL);
    let probe = |path: PathBuf| {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let is_later_shard = name.contains("-of-0") && !name.contains("-00001-of-");
        if is_later_shard || !seen.insert(path.canonicalize().ok()?) {
            return None;
        }
        let file = Checkpoint::open(&path).ok()?;
        let identity = model_probe::identify(&file).ok()?;
        Some(Candidate {
            is_near: near.iter().any(|entry| entry.path == path),
            path,
            name,
            size: file.file_len(),
            likeness: family.likeness(identity.kind, &file),
            identity,
        })
    };
    paths.into_iter().filter_map(probe).collect()
}
