//! Keywords, as the library's `Request`.

use std::collections::HashMap;

use ggdit::{Cancel, Picture, Request};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde::de::{self, Deserialize, Visitor};
use serde_json::{Map, Value, json};

use super::errors::{RequestError, Result, bad_setting};

/// A request as JSON, and the files of the pictures in it that are not paths, by their names.
#[derive(FromPyObject)]
pub struct Keywords {
    json: String,
    pictures: HashMap<String, PyBackedBytes>,
}

impl Keywords {
    /// The pictures that are paths are left unread.
    pub fn request(&self, cancel: &Cancel) -> Result<Request> {
        let mut request = parse(&self.json)?;
        request.read_pictures(|name| match self.pictures.get(name) {
            Some(file) => Picture::from_bytes_until(name, file.to_vec(), cancel),
            None => Ok(Picture::unread(name)),
        })?;
        Ok(request)
    }
}

fn parse(json: &str) -> Result<Request> {
    let refusal = |error: serde_json::Error| RequestError::new_err(error.to_string());
    let keywords: Map<String, Value> = serde_json::from_str(json).map_err(refusal)?;
    // One at a time, since serde does not say which value it refused.
    for (key, value) in &keywords {
        let mut alone = json!({ "prompt": "" });
        alone[key] = value.clone();
        Request::deserialize(alone).map_err(|error| bad_setting(key, error))?;
    }
    Ok(Request::deserialize(Value::Object(keywords)).map_err(refusal)?)
}

/// The keywords that a request takes.
#[pyfunction]
pub fn request_keys() -> Vec<&'static str> {
    let mut keys = Vec::new();
    // It fails as soon as it has named its fields.
    let _ = Request::deserialize(FieldNames(&mut keys));
    keys
}

/// A deserializer that only notes which fields it is asked for.
struct FieldNames<'a>(&'a mut Vec<&'static str>);

impl<'de> de::Deserializer<'de> for FieldNames<'_> {
    type Error = de::value::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> std::result::Result<V::Value, Self::Error> {
        self.0.extend(fields);
        self.deserialize_any(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> std::result::Result<V::Value, Self::Error> {
        Err(de::Error::custom("there are no values"))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
