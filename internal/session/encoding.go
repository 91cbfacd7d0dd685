package session

import (
	"bytes"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/japanese"
	"golang.org/x/text/encoding/korean"
	"golang.org/x/text/encoding/simplifiedchinese"
	"golang.org/x/text/encoding/traditionalchinese"
)

// encodings has the encodings of Postgres, by its names, that can be converted here.
var encodings = map[string]encoding.Encoding{
	"UTF8":   encoding.Nop,
	"LATIN1": charmap.ISO8859_1, "LATIN2": charmap.ISO8859_2, "LATIN3": charmap.ISO8859_3, "LATIN4": charmap.ISO8859_4,
	"LATIN5": charmap.ISO8859_9, "LATIN6": charmap.ISO8859_10, "LATIN7": charmap.ISO8859_13, "LATIN8": charmap.ISO8859_14,
	"LATIN9": charmap.ISO8859_15, "LATIN10": charmap.ISO8859_16,
	"ISO_8859_5": charmap.ISO8859_5, "ISO_8859_6": charmap.ISO8859_6, "ISO_8859_7": charmap.ISO8859_7, "ISO_8859_8": charmap.ISO8859_8,
	"WIN866": charmap.CodePage866, "WIN874": charmap.Windows874, "KOI8R": charmap.KOI8R, "KOI8U": charmap.KOI8U,
	"WIN1250": charmap.Windows1250, "WIN1251": charmap.Windows1251, "WIN1252": charmap.Windows1252, "WIN1253": charmap.Windows1253,
	"WIN1254": charmap.Windows1254, "WIN1255": charmap.Windows1255, "WIN1256": charmap.Windows1256, "WIN1257": charmap.Windows1257,
	"WIN1258": charmap.Windows1258,
	"EUC_JP":  japanese.EUCJP, "SJIS": japanese.ShiftJIS, "EUC_KR": korean.EUCKR, "UHC": korean.EUCKR,
	"EUC_CN": simplifiedchinese.GBK, "GBK": simplifiedchinese.GBK, "GB18030": simplifiedchinese.GB18030, "BIG5": traditionalchinese.Big5,
}

// converter turns text in the server's encoding into the client's.
type converter struct{ from, to string }

func (s *Session) converter() converter { return converter{s.serverEncoding, s.dialect.Encoding} }

func (c converter) needed() bool {
	return c.from != c.to && c.from != "SQL_ASCII" && c.to != "SQL_ASCII"
}

func (c converter) convert(text []byte) (converted []byte, ok bool) {
	if !c.needed() || isASCII(text) {
		return text, true
	}
	from, to := encodings[c.from], encodings[c.to]
	if from == nil || to == nil {
		return nil, false
	}
	decoded, err := from.NewDecoder().Bytes(text)
	if err != nil || c.from != "UTF8" && bytes.ContainsRune(decoded, utf8.RuneError) {
		return nil, false
	}
	converted, err = to.NewEncoder().Bytes(decoded)
	return converted, err == nil
}
