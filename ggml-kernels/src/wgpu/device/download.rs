//! Copies to the host, which are queued first and waited for later.

use wgpu::BufferUsages;

use super::context::{Context, Mapping, NO_ROOM_FOR_OWN};
use super::recorder::Recorder;
use super::span::Span;
use crate::Result;

/// A download in flight. It has no copy if it has no values.
pub struct Transfer(Option<Copied>);

/// All that lies between a rectangle's first value and its last.
struct Copied {
    span: Span,
    /// What the word after those values must be, if passes are counted.
    passes: Option<u32>,
    mapping: Mapping,
}

impl Recorder<'_> {
    pub fn start_download(&mut self, x: Span) -> Result<Transfer> {
        if x.rows == 0 || x.cols == 0 {
            return Ok(Transfer(None));
        }
        let bytes = 4 * ((x.rows - 1) * x.stride + x.cols);
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let stream = &mut self.state.stream;
        let buffer = stream
            .create_buffer(bytes + 4, usage)?
            .ok_or(NO_ROOM_FOR_OWN)?;
        stream.encoder().copy_buffer_to_buffer(
            &x.buffer,
            4 * x.offset as u64,
            &buffer,
            0,
            bytes as u64,
        );
        let tally = stream
            .tally
            .as_ref()
            .map(|it| (it.counter.clone(), it.expected));
        if let Some((counter, _)) = &tally {
            stream
                .encoder()
                .copy_buffer_to_buffer(counter, 0, &buffer, bytes as u64, 4);
        }
        let submission = stream.submit()?.expect("the copy was just submitted");
        Ok(Transfer(Some(Copied {
            passes: tally.map(|(_, expected)| expected),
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
        let Some(Copied {
            span,
            passes,
            mapping,
        }) = self.0
        else {
            return Ok(Vec::new());
        };
        mapping.finish(context)?;
        let unmapped = |error| context.fail(&error);
        let bytes = span.buffer.get_mapped_range(..).map_err(unmapped)?;
        let all: &[f32] = bytemuck::cast_slice(&bytes);
        if passes.is_some_and(|expected| all[all.len() - 1].to_bits() != expected) {
            let cause = "it dropped some work, which took too long or did not fit its memory";
            return Err(context.fail(&format_args!(
                "{cause}; close other programs that use it, and start again"
            )));
        }
        let mut values = Vec::with_capacity(span.rows * span.cols);
        for row in 0..span.rows {
            values.extend_from_slice(&all[row * span.stride..][..span.cols]);
        }
        Ok(values)
    }
}

#[cfg(test)]
impl Recorder<'_> {
    /// As if the GPU had aborted a pass.
    pub fn lose_a_pass(&mut self) {
        self.state.stream.tally.as_mut().unwrap().expected += 1;
    }
}
