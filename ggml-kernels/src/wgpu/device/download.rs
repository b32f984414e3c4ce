//! Copies to the host, which are queued first and waited for later.

use wgpu::BufferUsages;

use super::context::{Context, Mapping};
use super::recorder::Recorder;
use super::span::Span;
use crate::Result;

/// A download in flight. It has no copy if it has no values.
pub struct Transfer(Option<Copied>);

/// All that lies between a rectangle's first value and its last.
struct Copied {
    span: Span,
    mapping: Mapping,
}

impl Recorder<'_> {
    pub fn start_download(&mut self, x: Span) -> Result<Transfer> {
        if x.rows == 0 || x.cols == 0 {
            return Ok(Transfer(None));
        }
        let bytes = 4 * ((x.rows - 1) * x.stride + x.cols);
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let buffer = self.device.context.create_own_buffer(bytes, usage)?;
        let stream = &mut self.state.stream;
        stream.encoder().copy_buffer_to_buffer(
            &x.buffer,
            4 * x.offset as u64,
            &buffer,
            0,
            bytes as u64,
        );
        let submission = stream.submit()?.expect("the copy was just submitted");
        Ok(Transfer(Some(Copied {
            mapping: Mapping::start(&buffer, wgpu::MapMode::Read, submission),
            span: Span {
                buffer,
                offset: 0,
                ..x
            },
        })))
    }
}

impl Transfer {
    pub fn finish(self, context: &Context) -> Result<Vec<f32>> {
        let Some(Copied { span, mapping }) = self.0 else {
            return Ok(Vec::new());
        };
        mapping.finish(context)?;
        let unmapped = |error| context.fail(&error);
        let bytes = span.buffer.get_mapped_range(..).map_err(unmapped)?;
        let all: &[f32] = bytemuck::cast_slice(&bytes);
        let mut values = Vec::with_capacity(span.rows * span.cols);
        for row in 0..span.rows {
            values.extend_from_slice(&all[row * span.stride..][..span.cols]);
        }
        Ok(values)
    }
}
