//! What wgpu does not tell of an adapter, asked of the API beneath it.
#![allow(unsafe_code)]

/// The memory that an adapter's buffers come from.
#[derive(Clone, Copy, Debug)]
pub struct Heap {
    pub total: u64,
    /// What this process may still take, if the driver says.
    pub free: Option<u64>,
}

pub fn heap(adapter: &wgpu::Adapter) -> Option<Heap> {
    #[cfg(any(windows, target_os = "linux"))]
    if let Some(heap) = vulkan::heap(adapter) {
        return Some(heap);
    }
    #[cfg(windows)]
    if let Some(heap) = dx12_heap(adapter) {
        return Some(heap);
    }
    #[cfg(target_vendor = "apple")]
    if let Some(heap) = metal_heap(adapter) {
        return Some(heap);
    }
    None
}

/// Every driver takes a dot product of four int8, but many make a dozen instructions of it.
pub fn has_int8_dot(adapter: &wgpu::Adapter) -> bool {
    #[cfg(any(windows, target_os = "linux"))]
    if let Some(has_it) = vulkan::has_int8_dot(adapter) {
        return has_it;
    }
    // Metal has none, and DirectX 12 does not say.
    let _ = adapter;
    false
}

#[cfg(any(windows, target_os = "linux"))]
mod vulkan {
    use ash::{ext, khr, vk};
    use wgpu::hal::api::Vulkan;

    use super::Heap;

    pub fn heap(adapter: &wgpu::Adapter) -> Option<Heap> {
        // SAFETY: the handle is only asked questions, and is not destroyed.
        let adapter = unsafe { adapter.as_hal::<Vulkan>() }?;
        let device = adapter.raw_physical_device();
        let instance = adapter.shared_instance().raw_instance();
        // SAFETY: the device is this instance's.
        let memory = unsafe { instance.get_physical_device_memory_properties(device) };
        // wgpu's allocator takes the first such type too.
        let is_local = |it: &&vk::MemoryType| {
            it.property_flags
                .contains(vk::MemoryPropertyFlags::DEVICE_LOCAL)
        };
        let index = memory
            .memory_types_as_slice()
            .iter()
            .find(is_local)?
            .heap_index as usize;

        let mut free = None;
        if can_ask_for(&adapter, ext::memory_budget::NAME) {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut properties =
                vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the instance has this call, and the device has the extension.
            unsafe { instance.get_physical_device_memory_properties2(device, &mut properties) };
            free = Some(budget.heap_budget[index].saturating_sub(budget.heap_usage[index]));
        }
        Some(Heap {
            total: memory.memory_heaps[index].size,
            free,
        })
    }

    pub fn has_int8_dot(adapter: &wgpu::Adapter) -> Option<bool> {
        // SAFETY: the handle is only asked questions, and is not destroyed.
        let adapter = unsafe { adapter.as_hal::<Vulkan>() }?;
        if !can_ask_for(&adapter, khr::shader_integer_dot_product::NAME) {
            return Some(false);
        }
        let mut dot = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut dot);
        let instance = adapter.shared_instance().raw_instance();
        // SAFETY: the instance has this call, and the device has the extension.
        unsafe {
            instance.get_physical_device_properties2(adapter.raw_physical_device(), &mut properties)
        };
        Some(dot.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE)
    }

    fn can_ask_for(adapter: &wgpu::hal::vulkan::Adapter, extension: &std::ffi::CStr) -> bool {
        let capabilities = adapter.physical_device_capabilities();
        let versions = [
            adapter.shared_instance().instance_api_version(),
            capabilities.properties().api_version,
        ];
        versions
            .iter()
            .all(|&version| version >= vk::API_VERSION_1_1)
            && capabilities.supports_extension(extension)
    }
}

#[cfg(windows)]
fn dx12_heap(adapter: &wgpu::Adapter) -> Option<Heap> {
    // SAFETY: the handle is only asked a question, and is not destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    // The default group of segments is the local one.
    let memory = adapter
        .raw_adapter()
        .query_video_memory_info(Default::default())
        .ok()?;
    Some(Heap {
        total: memory.Budget,
        free: Some(memory.Budget.saturating_sub(memory.CurrentUsage)),
    })
}

#[cfg(target_vendor = "apple")]
fn metal_heap(adapter: &wgpu::Adapter) -> Option<Heap> {
    use objc2_metal::MTLDevice;

    // SAFETY: the handle is only asked questions, and is not destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = adapter.raw_device();
    let total = device.recommendedMaxWorkingSetSize();
    Some(Heap {
        total,
        free: Some(total.saturating_sub(device.currentAllocatedSize() as u64)),
    })
}
