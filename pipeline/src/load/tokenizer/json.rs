//! Hugging Face's `tokenizer.json`.
//!
//! The library can read these itself, but it panics on a damaged one, and builds the whole
//! vocabulary twice.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{AddedToken, Result, Tokenizer};

use super::{build, charsmap};

#[derive(Deserialize)]
struct File<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(borrow)]
    model: Model<'a>,
}

#[derive(Deserialize)]
struct Model<'a> {
    /// An object for BPE, and an array for Unigram.
    #[serde(borrow)]
    vocab: &'a RawValue,
    #[serde(borrow)]
    merges: Option<&'a RawValue>,
    #[serde(default)]
    ignore_merges: bool,
    end_of_word_suffix: Option<String>,
    unk_id: Option<usize>,
}

/// `None` if its model is neither BPE nor Unigram.
pub(super) fn parse(json: &[u8]) -> Result<Option<Tokenizer>> {
    let File {
        added_tokens,
        normalizer,
        pre_tokenizer,
        model,
    } = serde_json::from_slice(json)?;
    let vocab = model.vocab.get();
    let mut charsmaps = Vec::new();
    collect_charsmaps(&normalizer, &mut charsmaps)?;
    let bpe = match model.merges.map(RawValue::get) {
        Some(merges) => {
            let merges = match serde_json::from_str(merges) {
                Ok(pairs) => pairs,
                Err(_) => build::split_merges(
                    serde_json::from_str::<Vec<String>>(merges)?
                        .iter()
                        .map(String::as_str),
                )?,
            };
            let options = BPE::builder().ignore_merges(model.ignore_merges);
            let options = options.end_of_word_suffix(model.end_of_word_suffix.unwrap_or_default());
            build::bpe_model(options, serde_json::from_str(vocab)?, merges)?
        }
        // transformers, too, takes only the pieces and the character map. The files' own rules vary
        // around whitespace.
        None if vocab.starts_with('[') => {
            let charsmap = charsmaps.first().map_or(&[][..], Vec::as_slice);
            return build::unigram(
                serde_json::from_str(vocab)?,
                model.unk_id,
                charsmap,
                added_tokens,
            )
            .map(Some);
        }
        None => return Ok(None),
    };
    // The library has compiled its reader of a whole file already, and not those of the parts.
    let rules = json!({
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "model": { "type": "BPE", "vocab": {}, "merges": [] },
    });
    let mut tokenizer: Tokenizer = rules.to_string().parse()?;
    tokenizer.with_model(bpe);
    tokenizer.add_tokens(added_tokens)?;
    Ok(Some(tokenizer))
}

/// Checks each character map in `normalizer`, and adds it to `found`.
fn collect_charsmaps(normalizer: &Value, found: &mut Vec<Vec<u8>>) -> Result<()> {
    let map = normalizer.get("precompiled_charsmap");
    if map.is_some() || normalizer["type"] == "Precompiled" {
        let map = BASE64_STANDARD.decode(map.and_then(Value::as_str).unwrap_or_default())?;
        charsmap::check(&map)?;
        found.push(map);
    }
    for inner in normalizer["normalizers"].as_array().into_iter().flatten() {
        collect_charsmaps(inner, found)?;
    }
    Ok(())
}
