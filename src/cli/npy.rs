//! NumPy's `.npy` format, as far as logits and traces need it: little-endian arrays in C order.

const MAGIC: &[u8] = b"\x93NUMPY";
const ALIGNMENT: usize = 64;

pub const FLOAT32: &str = "<f4";
pub const UINT16: &str = "<u2";

/// What comes before the values of an array of at least two dimensions.
pub fn header(kind: &str, shape: &[usize]) -> Vec<u8> {
    let shape: Vec<_> = shape.iter().map(usize::to_string).collect();
    let text = format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': ({}), }}", shape.join(", "));
    let before_text = MAGIC.len() + 4;
    let length = (before_text + text.len() + 1).next_multiple_of(ALIGNMENT) - before_text;
    [MAGIC, &[1, 0], &(length as u16).to_le_bytes(), format!("{text:<0$}\n", length - 1).as_bytes()].concat()
}

/// The shape and the values of a uint16 array. An error completes the sentence "FILE …".
pub fn read_uint16(file: &[u8]) -> Result<(Vec<usize>, Vec<u16>), String> {
    let (text, data) = split(file).ok_or("is not a .npy file, or is cut short")?;
    let text: String = String::from_utf8_lossy(text).replace('"', "'").split_whitespace().collect();
    if !text.contains(&format!("'descr':'{UINT16}'")) || !text.contains("'fortran_order':False") {
        return Err("does not hold little-endian uint16 values in C order".into());
    }
    let sizes = text.split_once("'shape':(").and_then(|(_, rest)| rest.split_once(')'));
    let shape =
        sizes.and_then(|(sizes, _)| sizes.split_terminator(',').map(|size| size.parse().ok()).collect());
    let shape: Vec<usize> = shape.ok_or("has no shape in its header")?;
    if shape.iter().try_fold(size_of::<u16>(), |bytes, &size| bytes.checked_mul(size)) != Some(data.len()) {
        return Err(format!("has {} bytes of values, which do not make the shape {shape:?}", data.len()));
    }
    Ok((shape, data.as_chunks().0.iter().map(|&bytes| u16::from_le_bytes(bytes)).collect()))
}

/// The header's text and the data.
fn split(file: &[u8]) -> Option<(&[u8], &[u8])> {
    match file.strip_prefix(MAGIC)? {
        [1, _, a, b, rest @ ..] => rest.split_at_checked(u16::from_le_bytes([*a, *b]).into()),
        [2 | 3, _, a, b, c, d, rest @ ..] => {
            rest.split_at_checked(u32::from_le_bytes([*a, *b, *c, *d]) as usize)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_is_numpy_s_own() {
        let text = "{'descr': '<f4', 'fortran_order': False, 'shape': (96, 320), }";
        assert_eq!(
            header(FLOAT32, &[96, 320]),
            [b"\x93NUMPY\x01\x00v\x00", format!("{text:117}\n").as_bytes()].concat()
        );
    }

    #[test]
    fn only_a_whole_array_of_the_right_type_is_read() {
        let file = [header(UINT16, &[1, 2]), vec![1, 0, 0, 1]].concat();
        assert_eq!(read_uint16(&file), Ok((vec![1, 2], vec![1, 256])));
        assert!((0..file.len()).all(|length| read_uint16(&file[..length]).is_err()));
        assert!(read_uint16(&[header(FLOAT32, &[1, 1]), vec![0; 4]].concat()).is_err());
        assert!(read_uint16(&header(UINT16, &[usize::MAX, 2])).is_err());
    }
}
