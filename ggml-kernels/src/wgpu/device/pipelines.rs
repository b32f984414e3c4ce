//! Compiling each shader once, when it is first needed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use wgpu::{BindGroupLayoutEntry, BindingType, BufferBindingType, ErrorFilter};

use super::context::{Context, on_one_line};
use crate::gpu::threads::lock;
use crate::wgpu::shaders::preprocess::{Program, preprocess};
use crate::wgpu::shaders::shader::Shader;
use crate::{Error, Result};

pub struct Pipeline {
    pub program: Program,
    pub layout: wgpu::BindGroupLayout,
    pub compiled: wgpu::ComputePipeline,
}

/// A pipeline, or why the driver refused it. A thread that needs one that is being compiled waits for it.
type Slot = OnceLock<Result<Arc<Pipeline>, String>>;

#[derive(Default)]
pub struct Pipelines(Mutex<HashMap<Shader, Arc<Slot>>>);

impl Pipelines {
    pub fn get(&self, context: &Context, shader: &Shader) -> Result<Arc<Pipeline>> {
        let slot = lock(&self.0).entry(shader.clone()).or_default().clone();
        let compiled = slot.get_or_init(|| compile(context, shader).map(Arc::new));
        context.check()?;
        let name = &context.info.name;
        let refusal = |why| {
            Error::Device(format!(
                "the driver of the {name} cannot compile {shader}: {why}"
            ))
        };
        compiled.clone().map_err(refusal)
    }
}

fn compile(context: &Context, shader: &Shader) -> Result<Pipeline, String> {
    let device = &context.device;
    let label = shader.to_string();
    let mut program = preprocess(shader);
    let filters = [ErrorFilter::Validation, ErrorFilter::Internal];
    let scopes = filters.map(|filter| device.push_error_scope(filter));

    let source = wgpu::ShaderModuleDescriptor {
        label: Some(&label),
        source: wgpu::ShaderSource::Wgsl(std::mem::take(&mut program.wgsl).into()),
    };
    #[expect(unsafe_code)]
    // SAFETY: wgpu's own checks would put a clamp in every inner loop. These shaders reach tensors only through
    // `tensor.wgsl`, which keeps to rectangles that `Backend` has checked, and other buffers at sizes that their plans
    // give. Each loop counts up to an argument, and no divisor is 0.
    let module = unsafe {
        device.create_shader_module_trusted(source, wgpu::ShaderRuntimeChecks::unchecked())
    };

    let layout = bind_group_layout(device, &program);
    let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label: None,
        bind_group_layouts: &[Some(&layout)],
        immediate_size: 0,
    });
    let compiled = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some(&label),
        layout: Some(&pipeline_layout),
        module: &module,
        entry_point: None,
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });

    let errors = Vec::from_iter(
        scopes
            .into_iter()
            .rev()
            .filter_map(|scope| pollster::block_on(scope.pop())),
    );
    match errors.first() {
        Some(error) => Err(on_one_line(error)),
        None => Ok(Pipeline {
            program,
            layout,
            compiled,
        }),
    }
}

fn bind_group_layout(device: &wgpu::Device, program: &Program) -> wgpu::BindGroupLayout {
    let buffers = program
        .buffers
        .iter()
        .map(|buffer| BufferBindingType::Storage {
            read_only: !buffer.is_written,
        });
    let entry = |(binding, ty)| BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: BindingType::Buffer {
            ty,
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    };
    let types = std::iter::once(BufferBindingType::Uniform).chain(buffers);
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &Vec::from_iter((0..).zip(types).map(entry)),
    })
}
