//! What one line, row or item of a prompts file says, whatever the file's form.

use std::fmt;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::refuse;
use crate::request::limits;
use crate::{Error, Request, Result, parse_size};

/// A [`Request`]'s keys, and `output`.
pub(crate) const KEYS: [&str; 31] = [
    "prompt",
    "negative_prompt",
    "width",
    "height",
    "frames",
    "steps",
    "cfg",
    "guidance",
    "seed",
    "sampler",
    "scheduler",
    "shift",
    "cache",
    "loras",
    "image",
    "strength",
    "mask",
    "mask_mode",
    "outpaint",
    "upscale",
    "upscale_strength",
    "control_image",
    "control_scale",
    "references",
    "reference_size",
    "first_frame",
    "last_frame",
    "encode_tile",
    "decode_tile",
    "previews",
    "output",
];
/// The keys whose values may have a fraction, which many countries write with a comma.
const FRACTIONS: [&str; 8] = [
    "cfg",
    "guidance",
    "shift",
    "cache",
    "strength",
    "upscale",
    "upscale_strength",
    "control_scale",
];
/// What a spreadsheet saves in place of a formula that failed.
const FORMULA_ERRORS: [&str; 10] = [
    "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!",
    "#ERROR!",
];

/// One image's worth of a prompts file.
#[derive(Debug)]
#[non_exhaustive]
pub struct Line {
    /// Where it is in the file.
    pub origin: Origin,
    /// A line that cannot be used spoils no other.
    pub entry: Result<Entry>,
    /// What is left of an entry that cannot be used: its output, which a later line may be waiting for.
    spoilt: Option<Box<Entry>>,
}

/// The known keys of a row or an object, with their values. Any value may be text, as a cell is.
pub(super) type Fields = Vec<(&'static str, Value)>;

/// A place in a prompts file, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Origin {
    /// The line on which it starts, as an editor counts.
    Line(usize),
    /// Its place in a JSON list.
    Item(usize),
}

/// What one line says.
#[derive(Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Entry {
    /// Its prompt, and the settings in which it departs from the batch's.
    pub request: Request,
    /// Its file's name, which stays inside the output folder.
    pub output: Option<PathBuf>,
    /// Whether its LoRAs, even none, replace the batch's.
    has_loras: bool,
    /// The same for its references.
    has_references: bool,
}

impl Line {
    /// The one line of a batch that has no file.
    pub fn only(prompt: &str) -> Self {
        Self {
            origin: Origin::Line(1),
            entry: Ok(Entry::plain(prompt)),
            spoilt: None,
        }
    }

    pub(super) fn plain(origin: Origin, prompt: &str) -> Self {
        Self {
            origin,
            entry: refuse_formula_error(prompt).map(|()| Entry::plain(prompt)),
            spoilt: None,
        }
    }

    pub(super) fn from_fields(origin: Origin, fields: Result<Fields>) -> Self {
        let output = fields
            .iter()
            .flatten()
            .find(|(key, _)| *key == "output")
            .cloned();
        let entry = fields.and_then(Entry::from_fields);
        let alone = |output| Entry::from_fields(vec![("prompt", "".into()), output]).ok();
        Self {
            origin,
            spoilt: output
                .filter(|_| entry.is_err())
                .and_then(alone)
                .map(Box::new),
            entry,
        }
    }

    /// The entry by which its images are named, even if they cannot be made.
    pub(super) fn naming(&self) -> Option<&Entry> {
        self.entry.as_ref().ok().or(self.spoilt.as_deref())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(number) => write!(f, "line {number}"),
            Self::Item(number) => write!(f, "item {number}"),
        }
    }
}

/// The key that a column's heading or an object's `name` stands for.
pub(super) fn key_of(name: &str) -> Option<&'static str> {
    let words = Vec::from_iter(name.split_whitespace()).join("_");
    match words.to_lowercase().replace('-', "_").as_str() {
        "prompts" | "positive_prompt" => Some("prompt"),
        "negative" => Some("negative_prompt"),
        "cfg_scale" => Some("cfg"),
        "sampler_name" => Some("sampler"),
        "schedule_type" => Some("scheduler"),
        "lora" => Some("loras"),
        "reference" => Some("references"),
        "size" | "resolution" => Some("size"),
        name => KEYS.into_iter().find(|&key| key == name),
    }
}

impl Entry {
    pub(super) fn plain(prompt: &str) -> Self {
        Self {
            request: Request::new(prompt),
            ..Self::default()
        }
    }

    fn from_fields(given: Fields) -> Result<Self> {
        let mut output = None;
        let mut size = None;
        let mut fields = Vec::new();
        let mut seen = Vec::new();
        for (key, value) in given {
            if seen.contains(&key) {
                refuse!(Prompts, "it has a duplicate `{key}`");
            }
            seen.push(key);
            let value = match value {
                Value::String(text) => {
                    refuse_formula_error(&text)?;
                    from_text(key, text)
                }
                value => value,
            };
            match (key, value) {
                (_, Value::Null) => {}
                ("output", Value::String(name)) => output = Some(output_named(name)?),
                ("output", value) => refuse!(Prompts, "output: {value} is not a file's name"),
                ("size", value) => size = Some(value),
                (key, value) => fields.push((key, value)),
            }
        }
        // A shop's `Size` is as likely to be a shirt's, and is then one more spare column.
        let sides = size.as_ref().and_then(Value::as_str).and_then(sides);
        for (key, side) in sides.into_iter().flatten() {
            if fields.iter().any(|&(given, _)| given == key) {
                refuse!(Prompts, "it has both `size` and `{key}`; remove one");
            }
            fields.push((key, side.into()));
        }
        let has = |wanted| fields.iter().any(|&(key, _)| key == wanted);
        if !has("prompt") {
            refuse!(Prompts, "it has no `prompt`");
        }
        Ok(Self {
            request: request_from(&fields)?,
            output,
            has_loras: has("loras"),
            has_references: has("references"),
        })
    }

    /// Its request over `base`. A file from elsewhere may name nothing outside the current folder.
    pub(super) fn request(&self, base: &Request) -> Result<Request> {
        let mut request = self.request.clone();
        let loras = request.loras.iter().map(|lora| lora.path.as_path());
        let pictures = request.pictures().map(|picture| Path::new(picture.name()));
        if let Some(path) = loras.chain(pictures).find(|path| !stays_inside(path)) {
            refuse!(
                Prompts,
                "{path:?} is not a file in the current folder; link it here, or give it to the whole batch"
            );
        }
        if !self.has_loras {
            request.loras.clone_from(&base.loras);
        }
        limits::check_reference_count(request.references.len())?;
        let mut request = request.or(base);
        if self.has_references {
            request.references.clone_from(&self.request.references);
        }
        Ok(request)
    }
}

fn refuse_formula_error(text: &str) -> Result<()> {
    let text = text.trim();
    if FORMULA_ERRORS.contains(&text) {
        refuse!(
            Prompts,
            "{text} is a spreadsheet's error; mend that cell's formula"
        );
    }
    Ok(())
}

/// The fields that a size such as `1024x768` stands for.
fn sides(size: &str) -> Option<[(&'static str, usize); 2]> {
    let (width, height) = parse_size(size)?;
    Some([("width", width), ("height", height)])
}

/// The value of `key` that is written as `text`.
fn from_text(key: &str, text: String) -> Value {
    let trimmed = text.trim();
    match key {
        "prompt" | "negative_prompt" => text.into(),
        _ if trimmed.is_empty() => Value::Null,
        "loras" | "references" if trimmed.starts_with('[') => {
            trimmed.parse().unwrap_or(text.as_str().into())
        }
        "loras" => split_loras(trimmed).into(),
        "references" => split_pictures(trimmed).into(),
        "previews" => trimmed.to_lowercase().parse().unwrap_or(trimmed.into()),
        _ if FRACTIONS.contains(&key) => trimmed.replace(',', ".").into(),
        _ => trimmed.into(),
    }
}

/// `ink:0.8; paper`, or the same with line breaks or with a comma and a space.
fn split_loras(text: &str) -> Vec<String> {
    let names = text.split([';', '\n']).flat_map(|part| part.split(", "));
    let with_a_point = |lora: &str| match lora.rsplit_once(':') {
        Some((name, scale)) if scale.replace(',', ".").parse::<f32>().is_ok() => {
            format!("{name}:{}", scale.replace(',', "."))
        }
        _ => lora.into(),
    };
    let names = names.map(str::trim).filter(|name| !name.is_empty());
    names.map(with_a_point).collect()
}

/// `fox.png; ferry.png`, or the same with line breaks. A picture's name often has a comma.
fn split_pictures(text: &str) -> Vec<&str> {
    let names = text.split([';', '\n']).map(str::trim);
    names.filter(|name| !name.is_empty()).collect()
}

fn request_from(fields: &[(&'static str, Value)]) -> Result<Request> {
    let parse = |fields: Vec<(&str, Value)>| {
        let mut object = Map::new();
        for (key, value) in fields {
            object.insert(key.into(), value);
        }
        Request::deserialize(&Value::Object(object))
    };
    parse(fields.into()).map_err(|error| {
        // serde does not say whose value it was, so each is tried alone.
        let is_at_fault = |(key, value): &&(&'static str, Value)| match *key {
            "prompt" => !value.is_string(),
            key => parse(vec![("prompt", "".into()), (key, value.clone())]).is_err(),
        };
        let key = fields.iter().find(is_at_fault).map_or("", |(key, _)| key);
        Error::Prompts(format!("{key}: {error}"))
    })
}

fn output_named(name: String) -> Result<PathBuf> {
    if !stays_inside(name.as_ref()) {
        refuse!(
            Prompts,
            "output {name:?} is not a file in the output folder"
        );
    }
    // Each image's path is printed as one line.
    if name.contains(char::is_control) {
        refuse!(Prompts, "output {name:?} has a control character");
    }
    Ok(name.into())
}

fn stays_inside(path: &Path) -> bool {
    let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    path.file_name().is_some() && path.components().all(is_plain)
}
