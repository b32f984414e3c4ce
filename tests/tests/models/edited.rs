//! Copies of the fixtures, changed as converters and publishers change files.

use std::path::Path;

use dit_models::checkpoint::Checkpoint;
use ggml_kernels::{Cpu, DryRun, Format, Packed};
use gguf_format::{GgufFile, Metadata, TensorType, Writer};

use crate::support::{Fixture, transformer, velocity};

#[derive(Clone)]
pub struct Stored {
    pub name: String,
    pub shape: Vec<usize>,
    pub ty: TensorType,
    pub bytes: Vec<u8>,
}

impl Stored {
    pub fn new(name: &str, shape: &[usize], ty: TensorType, values: &[f32]) -> Self {
        let bytes = Format::from_ggml_id(ty.id())
            .unwrap()
            .encode(values)
            .unwrap();
        Self {
            name: name.into(),
            shape: shape.into(),
            ty,
            bytes,
        }
    }

    pub fn values(&self) -> Vec<f32> {
        let format = Format::from_ggml_id(self.ty.id()).unwrap();
        Packed::new(format, 1, self.shape.iter().product(), self.bytes.clone())
            .unwrap()
            .decode()
            .unwrap()
    }

    pub fn convert(&mut self, ty: TensorType) {
        *self = Self::new(&self.name, &self.shape, ty, &self.values());
    }
}

/// A GGUF in memory.
#[derive(Clone)]
pub struct Edited {
    pub metadata: Metadata,
    pub tensors: Vec<Stored>,
}

impl Edited {
    pub fn read(path: &Path) -> Self {
        let file = GgufFile::open(path).unwrap();
        let tensors = file.header().tensors.iter();
        let tensors = tensors.map(|t| Stored {
            name: t.name.clone(),
            shape: t.shape.clone(),
            ty: t.ty,
            bytes: file.data(t).into(),
        });
        Self {
            metadata: file.header().metadata.clone(),
            tensors: tensors.collect(),
        }
    }

    pub fn with(&self, name: &str, edit: impl FnOnce(&mut Stored)) -> Self {
        let mut copy = self.clone();
        edit(
            copy.tensors
                .iter_mut()
                .find(|tensor| tensor.name == name)
                .unwrap(),
        );
        copy
    }

    pub fn with_each(&self, edit: impl FnMut(&mut Stored)) -> Self {
        let mut copy = self.clone();
        copy.tensors.iter_mut().for_each(edit);
        copy
    }

    pub fn plus(&self, name: &str) -> Self {
        let mut copy = self.clone();
        copy.tensors
            .push(Stored::new(name, &[2, 4], TensorType::F32, &[f32::NAN; 8]));
        copy
    }

    pub fn without(&self, prefixes: &[&str]) -> Self {
        let mut copy = self.clone();
        copy.tensors.retain(|tensor| {
            !prefixes
                .iter()
                .any(|prefix| tensor.name.starts_with(prefix))
        });
        copy
    }

    pub fn bytes(&self) -> Vec<u8> {
        let table = self
            .tensors
            .iter()
            .map(|tensor| (tensor.name.clone(), tensor.shape.clone(), tensor.ty));
        let mut writer = Writer::new(Vec::new(), &self.metadata, table).unwrap();
        self.tensors
            .iter()
            .for_each(|tensor| writer.write(&tensor.bytes).unwrap());
        writer.finish().unwrap()
    }

    pub fn open(&self) -> Checkpoint {
        Checkpoint::from_bytes("edited.gguf", self.bytes()).unwrap()
    }
}

/// With Q8_0 layers, BF16 refiners and embedders and F32 norms, this is the released layout of
/// Z-Image.
pub fn model(family: &str) -> Edited {
    Edited::read(&Fixture::of_type(family, TensorType::Q8_0).files.transformer)
}

/// The family's first text encoder.
pub fn encoder(family: &str) -> Edited {
    Edited::read(
        &Fixture::of_type(family, TensorType::Q8_0)
            .files
            .text_encoders[0],
    )
}

pub fn run(family: &str, file: &Edited) -> Vec<f32> {
    velocity(family, &file.open(), &Cpu::new().unwrap())
}

pub fn warnings(family: &str, file: &Checkpoint) -> String {
    transformer(family, file, &DryRun::cpu())
        .unwrap()
        .warnings
        .join("\n")
}

#[track_caller]
pub fn assert_refused(family: &str, file: &Edited, causes: &[&str]) {
    let message = transformer(family, &file.open(), &DryRun::cpu())
        .err()
        .expect("it loaded")
        .to_string();
    assert!(
        message.contains("edited.gguf") && causes.iter().all(|cause| message.contains(cause)),
        "{message}"
    );
}

pub fn renamed(file: &Edited, substitutions: &[(&str, &str)]) -> Edited {
    file.with_each(|tensor| {
        let name = substitutions
            .iter()
            .fold(format!("^{}", tensor.name), |name, (from, to)| {
                name.replace(from, to)
            });
        tensor.name = name.trim_start_matches('^').into();
    })
}
