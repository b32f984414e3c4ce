// The activation that the shader was built for.

fn sigmoid(x: vec4f) -> vec4f {
    // A driver may assume that nothing is infinite. `min` would lose a NaN.
    let bounded = select(x, vec4f(-80.0), x < vec4f(-80.0));
    return 1.0 / (1.0 + exp(-bounded));
}

// Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
fn normal_cdf(x: vec4f) -> vec4f {
    let z = abs(x) * 0.70710678;
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-z * z);
    return select(1.0 - tail, tail, x < vec4f());
}

fn activated(x: vec4f) -> vec4f {
#if IDENTITY
    return x;
#end
#if SILU
    return x * sigmoid(x);
#end
#if GELU
    return x * normal_cdf(x);
#end
#if GELU_TANH
    return x * sigmoid(1.5957691216 * x * (1.0 + 0.044715 * x * x));
#end
#if QUICK_GELU
    return x * sigmoid(1.702 * x);
#end
#if SIGMOID
    return sigmoid(x);
#end
#if TANH
    // Metal's own `tanh` gives NaN for large values.
    return 2.0 * sigmoid(2.0 * x) - 1.0;
#end
}
