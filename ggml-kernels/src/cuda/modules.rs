//! The embedded PTX. A module is unpacked and handed to the driver, which compiles and caches it, on first use.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};

use super::driver::call::{Handle, check, fetch};
use super::driver::context::Context;
use crate::Result;
use crate::cuda_plan::catalog::{MODULES, Module};
use crate::gpu::threads::{joined, lock};

/// A kernel must ask for more dynamic shared memory than this.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

type Function = Handle<sys::CUfunction>;

struct Loaded {
    module: Handle<sys::CUmodule>,
    functions: HashMap<&'static str, Function>,
}

pub struct Modules {
    context: Arc<Context>,
    /// In the catalog's order. One lock each, so that a module being compiled holds up no other.
    loaded: Vec<Mutex<Option<Loaded>>>,
}

impl Modules {
    pub fn new(context: Arc<Context>) -> Self {
        let loaded = MODULES.iter().map(|_| Mutex::default()).collect();
        Self { context, loaded }
    }

    fn compile(&self, module: &Module) -> Result<Loaded> {
        let ptx = miniz_oxide::inflate::decompress_to_vec(module.deflated_ptx)
            .expect("the embedded PTX is whole");
        let ptx = CString::new(ptx).expect("PTX is text");
        self.context.gpu.enter()?;
        let doing = format!("loading the kernels of {module}");
        // SAFETY: the image is PTX text that ends in a NUL, and the call fills the pointer.
        let handle = unsafe {
            fetch(&doing, |handle| {
                sys::cuModuleLoadData(handle, ptx.as_ptr().cast())
            })
        }?;
        Ok(Loaded {
            module: Handle(handle),
            functions: HashMap::new(),
        })
    }

    fn with_loaded<T>(
        &self,
        module: &Module,
        with: impl FnOnce(&mut Loaded) -> Result<T>,
    ) -> Result<T> {
        let mut slot = lock(&self.loaded[module.index()]);
        match &mut *slot {
            Some(loaded) => with(loaded),
            None => with(slot.insert(self.compile(module)?)),
        }
    }

    pub fn load(&self, module: &Module) -> Result<()> {
        self.with_loaded(module, |_| Ok(()))
    }

    /// Loads `modules` on all cores, since the driver compiles each on one.
    pub fn load_all(&self, modules: &[&Module]) -> Result<()> {
        let taken = AtomicUsize::new(0);
        let work = || {
            std::iter::from_fn(|| modules.get(taken.fetch_add(1, Relaxed)))
                .try_for_each(|module| self.load(module))
        };
        let cores = thread::available_parallelism().map_or(1, usize::from);
        thread::scope(|scope| {
            let workers: Vec<_> = (0..cores.min(modules.len()))
                .map(|_| scope.spawn(work))
                .collect();
            workers.into_iter().try_for_each(joined)
        })
    }

    pub fn function(&self, module: &Module, name: &'static str) -> Result<Function> {
        self.with_loaded(module, |loaded| {
            if let Some(&function) = loaded.functions.get(name) {
                return Ok(function);
            }
            let function = find_function(loaded, module, name)?;
            loaded.functions.insert(name, function);
            Ok(function)
        })
    }
}

fn find_function(loaded: &Loaded, module: &Module, name: &str) -> Result<Function> {
    let doing = "loading kernels";
    let symbol = CString::new(name).expect("a kernel's name is text");
    // SAFETY: the module is loaded, the name ends in a NUL, and the call fills the pointer.
    let function = unsafe {
        fetch(doing, |function| {
            sys::cuModuleGetFunction(function, loaded.module.0, symbol.as_ptr())
        })
    }?;
    let set = |attribute, value| {
        // SAFETY: the function is alive.
        let result = unsafe { sys::cuFuncSetAttribute(function, attribute, value) };
        check(result, doing)
    };

    let shared_bytes = module.tiling.shared_bytes;
    if shared_bytes > DEFAULT_SHARED_BYTES {
        set(
            Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            shared_bytes as i32,
        )?;
    }
    if name.starts_with("decode") {
        // A decoder shares a multiprocessor with a GEMM only if both divide its L1 and shared memory in the same way.
        set(
            Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
            100,
        )?;
    }
    Ok(Handle(function))
}

impl Drop for Modules {
    fn drop(&mut self) {
        self.context.settle();
        for loaded in self.loaded.iter().filter_map(|slot| lock(slot).take()) {
            // SAFETY: no stream has work left, so none of these kernels is running.
            unsafe { sys::cuModuleUnload(loaded.module.0) };
        }
    }
}
