// Counts the compute passes that ran to their end. See `src/wgpu/device/tally.rs`.

#write passes: array<u32>

@compute @workgroup_size(1)
fn main() {
    passes[args.first_item] += 1u;
}
