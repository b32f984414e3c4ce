//! Finding the adapters, and what each can do.

use std::cmp::Reverse;
use std::sync::LazyLock;

use wgpu::{Backends, CooperativeScalarType, DeviceType, Features, InstanceFlags};

use super::native;
use crate::wgpu::plan::card::{self, AdapterKind, Card, SubgroupSizes};
use crate::{Error, Result};

const INTEL: u32 = 0x8086;

/// What cooperative matrices need, beside themselves.
pub const COOPERATIVE: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
    .union(Features::SHADER_F16)
    .union(Features::SUBGROUP);

/// What the driver says about an adapter, usable or not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// Such as `AMD Radeon RX 7800 XT (RADV NAVI32)`.
    pub name: String,
    /// Its maker's PCI number, or 0.
    pub vendor: u32,
    /// `Vulkan`, `Metal` or `DirectX 12`.
    pub api: &'static str,
    /// Such as `radv Mesa 25.0.7`. Metal names none.
    pub driver: String,
    /// Where it computes.
    pub adapter_kind: AdapterKind,
    /// The memory that its buffers come from, in bytes, if the driver says.
    pub total_memory: Option<u64>,
    /// Those of `subgroups`, `cooperative matrices` and `int8 dot products` that it has.
    pub abilities: Vec<&'static str>,
}

impl AdapterInfo {
    /// What the adapters that share their tuned settings have in common.
    pub fn kind(&self) -> String {
        format!("{} {}", self.name, self.api)
    }

    pub(crate) fn read(adapter: &wgpu::Adapter) -> Self {
        let info = adapter.get_info();
        let card = card_of(adapter);
        let abilities = [
            card.subgroups.map(|_| "subgroups"),
            card.fragment_side.map(|_| "cooperative matrices"),
            card.has_int8_dot.then_some("int8 dot products"),
        ];
        Self {
            api: match info.backend {
                wgpu::Backend::Metal => "Metal",
                wgpu::Backend::Dx12 => "DirectX 12",
                _ => "Vulkan",
            },
            driver: format!("{} {}", info.driver, info.driver_info)
                .trim()
                .into(),
            name: info.name,
            vendor: info.vendor,
            adapter_kind: card.kind,
            total_memory: native::heap(adapter).map(|heap| heap.total),
            abilities: abilities.into_iter().flatten().collect(),
        }
    }
}

/// Every adapter, the best first. Windows lists a GPU twice, and only its Vulkan driver has cooperative matrices.
pub fn all() -> &'static [wgpu::Adapter] {
    static ADAPTERS: LazyLock<Vec<wgpu::Adapter>> = LazyLock::new(|| {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        descriptor.backends = Backends::VULKAN | Backends::METAL | Backends::DX12;
        // By default, a debug build would behave differently.
        descriptor.flags = InstanceFlags::empty();
        let descriptor = descriptor.with_env();
        let backends = descriptor.backends;
        let mut adapters =
            pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
        adapters.sort_by_cached_key(|adapter| {
            let info = adapter.get_info();
            let memory = native::heap(adapter).map(|heap| heap.total);
            (
                kind_of(&info),
                info.backend == wgpu::Backend::Dx12,
                Reverse(memory),
            )
        });
        adapters
    });
    &ADAPTERS
}

pub fn count() -> Result<usize> {
    match all().len() {
        0 => Err(Error::NoDevice(
            "no GPU has a Vulkan, Metal or DirectX 12 driver".into(),
        )),
        count => Ok(count),
    }
}

pub fn find(ordinal: usize) -> Result<&'static wgpu::Adapter> {
    let last = count()? - 1;
    let missing = || Error::NoDevice(format!("there is no adapter {ordinal}; the last is {last}"));
    all().get(ordinal).ok_or_else(missing)
}

/// Fails unless the adapter can run the plain kernels.
pub fn require_usable(adapter: &wgpu::Adapter) -> Result<()> {
    let limits = adapter.limits();
    let needs = [
        (
            "bytes of workgroup memory",
            limits.max_compute_workgroup_storage_size,
            card::WORKGROUP_BYTES,
        ),
        (
            "threads in a workgroup",
            most_threads(&limits),
            card::THREADS,
        ),
        (
            "buffers in a shader",
            limits.max_storage_buffers_per_shader_stage,
            card::BUFFERS,
        ),
    ];
    for (what, found, needed) in needs {
        if found < needed {
            let name = adapter.get_info().name;
            return Err(Error::UnsupportedDevice(format!(
                "the {name} has {found} {what}, and {needed} are needed"
            )));
        }
    }
    Ok(())
}

fn most_threads(limits: &wgpu::Limits) -> u32 {
    limits
        .max_compute_invocations_per_workgroup
        .min(limits.max_compute_workgroup_size_x)
}

fn kind_of(info: &wgpu::AdapterInfo) -> AdapterKind {
    match info.device_type {
        DeviceType::DiscreteGpu => AdapterKind::Discrete,
        DeviceType::IntegratedGpu => AdapterKind::Integrated,
        DeviceType::VirtualGpu | DeviceType::Other => AdapterKind::Other,
        DeviceType::Cpu => AdapterKind::Software,
    }
}

pub fn card_of(adapter: &wgpu::Adapter) -> Card {
    let info = adapter.get_info();
    let limits = adapter.limits();
    let mut sizes = SubgroupSizes {
        least: info.subgroup_min_size as usize,
        largest: info.subgroup_max_size as usize,
    };
    let is_metal = info.backend == wgpu::Backend::Metal;
    let is_apples = is_metal && info.name.starts_with("Apple");
    if is_apples {
        // wgpu gives the range of all GPUs that Metal has ever had.
        sizes = SubgroupSizes {
            least: 32,
            largest: 32,
        };
    }

    let has_fragments = |&side: &u32| {
        // Attention needs a thread for each of a subgroup's queries.
        side as usize <= sizes.largest
            && adapter.cooperative_matrix_properties().iter().any(|it| {
                [it.m_size, it.n_size, it.k_size] == [side; 3]
                    && it.ab_type == CooperativeScalarType::F16
                    && it.cr_type == CooperativeScalarType::F32
            })
    };
    let can_cooperate = adapter.features().contains(COOPERATIVE)
        && sizes.largest <= 64
        && most_threads(&limits) >= card::COOPERATIVE_THREADS
        // On an Intel Mac, Metal only imitates them.
        && (is_apples || !is_metal);
    let fragment_side = [16, 8]
        .into_iter()
        .find(has_fragments)
        .filter(|_| can_cooperate);

    // Shaders count bytes in 32 bits.
    let largest_buffer = limits
        .max_buffer_size
        .min(limits.max_storage_buffer_binding_size)
        .min(u32::MAX.into());
    Card {
        kind: kind_of(&info),
        subgroups: adapter
            .features()
            .contains(Features::SUBGROUP)
            .then_some(sizes),
        fragment_side: fragment_side.map(|side| side as usize),
        has_int8_dot: native::has_int8_dot(adapter),
        has_few_registers: info.vendor == INTEL,
        fails_silently: is_metal,
        largest_buffer: largest_buffer as usize,
    }
}
