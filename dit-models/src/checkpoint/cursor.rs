//! What a model's constructor calls.

use std::cell::RefCell;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use ggml_kernels::{Adapter, Backend, Conv, Element, Filter, Format, Matrix, Packed, Role, Tensor};

use super::entry::{Access, as_matrix};
use super::inventory::Inventory;
use super::ledger::Ledger;
use super::{Binding, Checkpoint, Embedding, Entry, Result};

/// Whether a Linear has a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bias {
    /// It has none.
    No,
    /// It has `NAME.bias`.
    Yes,
}

/// A place in the tree of a model's names, from which weights are taken by name and expected shape,
/// as from candle's `VarBuilder`. A constructor gets the root from [`bind!`](crate::bind).
///
/// Shapes are outermost first, as in PyTorch, and compare without their dimensions of 1. A tensor
/// that is missing or misshapen is no error here: it is recorded, so that all of them can be
/// reported at once.
///
/// A cursor also has the [`Role`] of the matrices that it binds. That is [`Role::Stem`] at the
/// root, and [`Role::Block`] inside [`Self::blocks`].
pub struct Cursor<B: Backend> {
    walk: Rc<Walk<B>>,
    prefix: String,
    role: Role,
}

/// What the cursors of one run of a constructor share.
struct Walk<B: Backend> {
    checkpoint: Checkpoint,
    /// Whether any of its matrices is stored for a matmul in 8 bits.
    is_int8: bool,
    backend: B,
    access: Access,
    ledger: RefCell<Ledger>,
    bindings: RefCell<Vec<Binding<B>>>,
    inventory: Arc<Inventory>,
}

impl<B: Backend> Cursor<B> {
    /// The cursor one or more segments further down.
    pub fn at(&self, name: impl Display) -> Self {
        Self {
            walk: self.walk.clone(),
            prefix: self.path(&name),
            role: self.role,
        }
    }

    /// The same place, with another role for its matrices and those below it.
    pub fn with_role(&self, role: Role) -> Self {
        Self {
            walk: self.walk.clone(),
            prefix: self.prefix.clone(),
            role,
        }
    }

    /// Binds a model's repeated blocks, `NAME.0` and so on. Their matrices can be streamed, and
    /// multiplied in 8 bits.
    pub fn blocks<T, E>(
        &self,
        name: &str,
        count: usize,
        new: impl Fn(&Self) -> Result<T, E>,
    ) -> Result<Vec<T>, E> {
        self.at(name).with_role(Role::Block).repeat(count, new)
    }

    /// Binds the first `count` numbered children of this place, in its role.
    pub fn repeat<T, E>(
        &self,
        count: usize,
        new: impl Fn(&Self) -> Result<T, E>,
    ) -> Result<Vec<T>, E> {
        let mut children = Vec::new();
        for index in 0..count {
            children.push(new(&self.at(index))?);
        }
        Ok(children)
    }

    /// The backend that receives the weights.
    pub fn backend(&self) -> &B {
        &self.walk.backend
    }

    /// Whether the file has the tensor `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.walk.checkpoint.contains(&self.path(&name))
    }

    /// Claims the tensor `name`, or all below it, without reading them. Any tensor left unclaimed
    /// is an error.
    pub fn skip(&self, name: impl Display) {
        self.walk.inventory.add_unused(&self.path(&name));
        self.walk.ledger.borrow_mut().skip(self.path(&name));
    }

    /// `NAME.weight` of `[outputs, inputs]`, which stays packed, with `NAME.bias`.
    pub fn linear(&self, name: &str, [outputs, inputs]: [usize; 2]) -> Result<Matrix<B>> {
        self.stack(&[(name, outputs)], inputs, Bias::Yes)
    }

    /// [`Self::linear`] from `NAME.weight` alone.
    pub fn linear_no_bias(&self, name: &str, [outputs, inputs]: [usize; 2]) -> Result<Matrix<B>> {
        self.stack(&[(name, outputs)], inputs, Bias::No)
    }

    /// A convolution of `shape` whose stride is its size, as a [`Self::linear`] on flattened
    /// patches.
    pub fn patch_embedding(&self, name: &str, shape: &[usize]) -> Result<Matrix<B>> {
        self.matrix(&[(name, shape.into())], Bias::Yes)
    }

    /// Several Linears of one input, each given by its name and its outputs, as one matrix.
    pub fn stack(&self, parts: &[(&str, usize)], inputs: usize, bias: Bias) -> Result<Matrix<B>> {
        let parts: Vec<_> = parts
            .iter()
            .map(|&(name, outputs)| (name, vec![outputs, inputs]))
            .collect();
        self.matrix(&parts, bias)
    }

    /// The embedding `NAME.weight` of `[ids, width]`, which stays in the file: pick its rows and
    /// decode those.
    pub fn embedding(&self, name: &str, shape: [usize; 2]) -> Result<Embedding> {
        let patches = &self.walk.checkpoint.patches;
        Ok(Embedding {
            table: self.weight(name, &shape)?,
            adapters: patches.of(&self.at(name).path(&"weight")).into(),
        })
    }

    /// The convolution `conv`, from `NAME.weight` of `shape` and `NAME.bias`.
    pub fn conv(&self, name: &str, shape: &[usize], conv: Conv) -> Result<Filter<B>> {
        let weights = self.patched_weight(name, shape)?;
        let bias = self.at(name).vector("bias", weights.rows())?;
        Ok(self.backend().filter(conv, &weights, Some(bias))?)
    }

    /// [`Self::conv`] from `NAME.weight` alone.
    pub fn conv_no_bias(&self, name: &str, shape: &[usize], conv: Conv) -> Result<Filter<B>> {
        let weights = self.patched_weight(name, shape)?;
        Ok(self.backend().filter(conv, &weights, None)?)
    }

    /// The tensor `name` as one F32 row.
    pub fn vector(&self, name: &str, len: usize) -> Result<Tensor<B>> {
        self.dense(name, &[len])
    }

    /// The tensor `name` in F32, with its innermost dimension as the columns.
    pub fn dense(&self, name: &str, shape: &[usize]) -> Result<Tensor<B>> {
        let values = self.values(name, shape)?;
        let cols = *shape.last().unwrap_or(&1);
        let rows = values.len() / cols;
        Ok(self.backend().upload(&values, rows, cols, Element::F32)?)
    }

    /// The tensor `name`, decoded on the host. It is all zeros while verifying, or if only a header
    /// is known.
    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let name = self.path(&name);
        let mut ledger = self.walk.ledger.borrow_mut();
        let values = ledger.claim_values(name.clone(), shape)?;
        self.patched(&name, shape, values)
    }

    pub(super) fn root(checkpoint: &Checkpoint, backend: &B, access: Access) -> Result<Self> {
        checkpoint.check_usable()?;
        let walk = Walk {
            checkpoint: checkpoint.clone(),
            is_int8: checkpoint.tensors().any(Entry::is_for_int8_matmul),
            backend: backend.clone(),
            access,
            ledger: RefCell::new(Ledger::new(checkpoint, access)),
            bindings: RefCell::default(),
            inventory: Arc::new(Inventory::new(checkpoint)),
        };
        Ok(Self {
            walk: Rc::new(walk),
            prefix: String::new(),
            role: Role::Stem,
        })
    }

    /// See [`Ledger::close`].
    pub(super) fn close(&self, finished: bool) -> Result<Vec<String>> {
        self.walk.ledger.borrow_mut().close(finished)
    }

    pub(super) fn take_bindings(&self) -> Vec<Binding<B>> {
        self.walk.bindings.take()
    }

    /// One matrix of the weights `parts`, each given by its name and its shape.
    fn matrix(&self, parts: &[(&str, Vec<usize>)], bias: Bias) -> Result<Matrix<B>> {
        let mut weights = Vec::new();
        let mut biases = Vec::new();
        let mut has_bias = bias == Bias::Yes;
        for (name, shape) in parts {
            let weight = self.weight(name, shape)?;
            let rows = weight.rows();
            if bias == Bias::Yes {
                biases.extend(self.at(name).values("bias", &[rows])?);
            } else {
                // An adapter may give a Linear a bias.
                let name = self.at(name).path(&"bias");
                has_bias |= !self.walk.checkpoint.patches.of(&name).is_empty();
                biases.extend(self.patched(&name, &[rows], vec![0.0; rows])?);
            }
            weights.push(weight);
        }
        let backend = self.backend();
        let biases = match has_bias {
            true => Some(backend.upload(&biases, 1, biases.len(), Element::F32)?),
            false => None,
        };
        let matrix = backend.matrix(&weights, biases, self.role_of(parts))?;

        let checkpoint = &self.walk.checkpoint;
        let mut rows = 0..0;
        for ((name, _), weight) in parts.iter().zip(&weights) {
            rows = rows.end..rows.end + weight.rows();
            let name = self.path(name);
            let entry = checkpoint.get(&format!("{name}.weight"));
            self.walk.bindings.borrow_mut().push(Binding {
                name,
                stored_name: entry.map_or("", |entry| entry.stored_name()).into(),
                matrix: matrix.clone(),
                rows: rows.clone(),
                role: self.role,
                inventory: self.walk.inventory.clone(),
            });
        }
        Ok(matrix)
    }

    /// This cursor's role, unless the file wants one of the weights `parts` multiplied exactly. It
    /// may say so. And what the maker of an INT8 ConvRot file left in floats is too sensitive to round.
    fn role_of(&self, parts: &[(&str, Vec<usize>)]) -> Role {
        let walk = &self.walk;
        let is_exact = |entry: &Entry| {
            entry.origin.full_precision || (walk.is_int8 && entry.origin.packing.is_none())
        };
        let mut names = parts
            .iter()
            .map(|(name, _)| format!("{}.weight", self.path(name)));
        let has_exact_part = names.any(|name| walk.checkpoint.get(&name).is_some_and(is_exact));
        match self.role {
            Role::Block | Role::SensitiveBlock if has_exact_part => Role::ExactBlock,
            role => role,
        }
    }

    /// `NAME.weight`, with its outermost dimension as the rows.
    fn weight(&self, name: &str, shape: &[usize]) -> Result<Packed> {
        let name = format!("{}.weight", self.path(&name));
        let rows = *shape.first().unwrap_or(&1);
        let mut ledger = self.walk.ledger.borrow_mut();
        let weight = ledger.claim(name.clone(), shape, rows)?;
        self.walk.inventory.add(&name, shape, rows);
        Ok(weight)
    }

    /// [`Self::weight`], with the checkpoint's patches merged in.
    fn patched_weight(&self, name: &str, shape: &[usize]) -> Result<Packed> {
        let weight = self.weight(name, shape)?;
        let name = self.at(name).path(&"weight");
        let adapters = self.walk.checkpoint.patches.of(&name);
        if adapters.is_empty() || !weight.has_data() {
            return Ok(weight);
        }
        let values = Adapter::merge(&weight, adapters)?;
        Ok(Packed::encode(
            Format::F32,
            weight.rows(),
            weight.cols(),
            &values,
        )?)
    }

    /// The `values` of the tensor whose whole name is `name`, with the checkpoint's patches merged
    /// in.
    fn patched(&self, name: &str, shape: &[usize], values: Vec<f32>) -> Result<Vec<f32>> {
        let [rows, _] = as_matrix(shape);
        self.walk.inventory.add(name, shape, rows);
        match self.walk.access {
            Access::Data => self.walk.checkpoint.patches.apply(name, values, rows),
            Access::Shapes => Ok(values),
        }
    }

    fn path(&self, name: &dyn Display) -> String {
        if self.prefix.is_empty() {
            name.to_string()
        } else {
            format!("{}.{name}", self.prefix)
        }
    }
}
